description: The example scripts of transformers, which train and evaluate small text, image and audio models.
source: {git: https://github.com/huggingface/transformers, ref: main}
system: [ffmpeg, libgl, libsndfile]  # datasets decodes audio with torchcodec and FFmpeg
# The test file imports every script, so any selection needs every package.
install: [., -r examples/pytorch/_tests_requirements.txt, torchcodec]
override: [torch, accelerate]  # that file has capped torch at times, and takes accelerate from its main branch
# The summarization script downloads only punkt, but NLTK 3.9 and later read punkt_tab.
setup: python -c "import nltk; nltk.download('punkt_tab')"
env:
  TRANSFORMERS_TEST_DEVICE: "{{ device }}"
  TRANSFORMERS_TEST_BACKEND: null  # a module to import, so it must not be empty
  RUN_SLOW: "1"
  HF_UPDATE_DOWNLOAD_COUNTS: "0"  # otherwise each data file and metric is reported to a second host
  NO_ALBUMENTATIONS_UPDATE: "1"  # otherwise its import asks PyPI for a newer release
pytest: [examples/pytorch/test_pytorch_examples.py]
expect: "device: {{ device }}"  # Trainer picks its own device, and the scripts log it
timeout: {test: 30m, job: 4h}
min_tests: 15  # upstream's conftest.py makes a run of no tests exit 0
shards: auto
by_device:
  accelerator:
    env: {PYTEST_PLUGINS: nightrig.agent.plugins.trainer_device}  # fails an example that ran on the CPU
  npu:
    env: {TRANSFORMERS_TEST_BACKEND: torch_npu}
