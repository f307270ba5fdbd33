description: PyTorch's own device-generic tests, from the commit that the installed wheel was built from.
source:
  git: https://github.com/pytorch/pytorch
  ref: torch
  only: [pytest.ini, test, tools]  # the unbuilt torch/ would hide the installed one
# pytest 9 rejects test/conftest.py of older commits. For recent ones, `override: [pytest]` lifts the limit.
install: [pytest<9, expecttest, hypothesis, numpy, psutil, pyyaml, scipy, setuptools]
setup:
  # torch names the first class that a process makes for a private-use backend TestXPRIVATEUSE1, and later ones
  # TestXNPU. Then a test's id would change when a crash restarts pytest. This plugin makes each class a first.
  - |
    mkdir -p .plugins && cat > .plugins/steady_class_names.py <<'PYTHON'
    from torch.testing._internal import common_device_type as generic

    base, desired = generic.PrivateUse1TestBase, generic.get_desired_device_type_test_bases

    def afresh(*args, **kwargs):
        base.device_type = "privateuse1"
        if "primary_device" in vars(base):
            del base.primary_device
        return desired(*args, **kwargs)

    generic.get_desired_device_type_test_bases = afresh
    PYTHON
env:
  PYTORCH_TESTING_DEVICE_ONLY_FOR: "{{ device }}"
  PYTHONPATH: .plugins
  PYTEST_PLUGINS: steady_class_names
pytest:
  - test/test_binary_ufuncs.py
  - test/test_complex.py
  - test/test_foreach.py
  - test/test_indexing.py
  - test/test_linalg.py
  - test/test_modules.py
  - test/test_nn.py
  - test/test_ops.py
  - test/test_ops_gradients.py
  - test/test_optim.py
  - test/test_reductions.py
  - test/test_scatter_gather_ops.py
  - test/test_shape_ops.py
  - test/test_sort_and_select.py
  - test/test_tensor_creation_ops.py
  - test/test_torch.py
  - test/test_type_promotion.py
  - test/test_unary_ufuncs.py
  - test/test_view_ops.py
  - -pnightrig.agent.plugins.hardware_labels  # as --hw-classification ACCELERATOR, for the classes with a label
  - -k=_{{ device }}  # the files' other tests pass with no device at all
timeout: {test: 15m, job: 20h}
min_tests: 10000
shards: auto
