description: The programs of pytorch/examples through upstream's own script, each as one test.
source: {git: https://github.com/pytorch/examples, ref: main}
system: [curl, git]
install:
  - -r dcgan/requirements.txt
  - -r fast_neural_style/requirements.txt
  - -r fx/requirements.txt
  - -r gat/requirements.txt
  - -r gcn/requirements.txt
  - -r imagenet/requirements.txt
  - -r mnist/requirements.txt
  - -r mnist_forward_forward/requirements.txt
  - -r mnist_hogwild/requirements.txt
  - -r mnist_rnn/requirements.txt
  - -r regression/requirements.txt
  - -r reinforcement_learning/requirements.txt
  - -r siamese_network/requirements.txt
  - -r time_sequence_prediction/requirements.txt
  - -r vae/requirements.txt
  - -r word_language_model/requirements.txt
override: [torch]  # two examples ask for an old torch
setup:
  # The script installs each example's requirements again. With these overrides the locked ones satisfy it.
  - printf '%s\n' torch torchvision torchaudio > any-torch.txt
  # It restores this image with git after every example, and fails if it cannot.
  - git init -q && git add -f fast_neural_style/images/output-images/amber-candy.jpg
env:
  USE_ACCEL: "False"
  PIP_INSTALL_ARGS: --offline --override ../any-torch.txt
  UV_NO_PROJECT: "1"
  MPLBACKEND: agg

# Called by its absolute path, the script runs nothing and exits 0.
x-on-any-device: &on-any-device
  dcgan: {run: ./run_python_examples.sh dcgan, expect: "Using device: {{ device }}"}
  fast_neural_style: {run: ./run_python_examples.sh fast_neural_style, expect: "Using device: {{ device }}"}
  gat: {run: ./run_python_examples.sh gat, expect: "Using {{ device }}\\S* device"}
  gcn: {run: ./run_python_examples.sh gcn, expect: "Using {{ device }}\\S* device"}
  imagenet: {run: ./run_python_examples.sh imagenet, expect: "Using device: {{ device }}"}
  mnist: {run: ./run_python_examples.sh mnist, expect: "Train Epoch"}  # it does not name its device
  siamese_network: {run: ./run_python_examples.sh siamese_network, expect: "Using device: {{ device }}"}
  vae: {run: ./run_python_examples.sh vae, expect: "Using device: {{ device }}"}
  word_language_model: {run: ./run_python_examples.sh word_language_model, expect: "Using device: {{ device }}"}
commands:
  <<: *on-any-device
  # The script keeps these on the CPU, where a pass says nothing of an accelerator.
  fx: {run: ./run_python_examples.sh fx, expect: Running example}
  mnist_forward_forward: {run: ./run_python_examples.sh mnist_forward_forward, expect: Running example}
  mnist_hogwild: {run: ./run_python_examples.sh mnist_hogwild, expect: Running example}
  mnist_rnn: {run: ./run_python_examples.sh mnist_rnn, expect: Running example}
  regression: {run: ./run_python_examples.sh regression, expect: Running example}
  reinforcement_learning: {run: ./run_python_examples.sh reinforcement_learning, expect: Running example}
  time_sequence_prediction: {run: ./run_python_examples.sh time_sequence_prediction, expect: Running example}
timeout: {test: 30m, job: 4h}
min_tests: 16
shards: auto
by_device:
  accelerator:
    env: {USE_ACCEL: "True"}  # the script ignores any other spelling
    commands: *on-any-device
    min_tests: 9
