type: npu
description: Ascend NPU, through CANN and torch_npu
axes:
  cann: 9.1.0
  chip: 910b  # 310p, 910, 910b, a3 or 950
  os: ubuntu22.04  # or openeuler24.03
  python: "3.11"
variant: cpu  # torch_npu refuses another accelerator's build of torch
default_index: cpu
base_image: quay.io/ascend/cann:{{ cann | lower }}-{{ chip | lower }}-{{ os | lower }}-py{{ python }}
package_manager: "{{ 'yum' if os.lower().startswith('openeuler') else 'apt' }}"
# CANN's operator compiler imports these. Without them the first operator fails with code 500001.
# Ascend tests with protobuf 6.
install: [absl-py, attrs, cffi, cython, decorator, numpy, pathlib2, protobuf<7, psutil, pyyaml, requests, scipy, sympy]
activate:  # as the image's entry point does; the second script came with CANN 8.5.0
  - /usr/local/Ascend/ascend-toolkit/set_env.sh
  - >-
    {% if cann.startswith(('8.0', '8.1', '8.2', '8.3', '8.5.0.alpha')) %}/dev/null{% else
    %}/usr/local/Ascend/cann-{{ cann | lower }}/share/info/ascendnpu-ir/bin/set_env.sh{% endif %}
  - /usr/local/Ascend/nnal/atb/set_env.sh
env:
  TORCH_DEVICE_BACKEND_AUTOLOAD: "1"
cpu_env:
  TORCH_DEVICE_BACKEND_AUTOLOAD: "0"
  ASCEND_RT_VISIBLE_DEVICES: ""
backend:
  package: torch-npu
  module: torch_npu
  git: https://gitcode.com/Ascend/pytorch.git
  ref: master
  # The tree has no .git to take a hash from. Ascend's own CI leaves out the same two parts.
  # For a torch that op-plugin does not list, the build would succeed and select no operator.
  build: |
    torch=$(python -c "from importlib.metadata import version; print(*version('torch').split('.')[:2], sep='.')")
    known=$(grep -s -m1 ^all_version: third_party/op-plugin/op_plugin/config/op_plugin_functions.yaml || true)
    if [ -n "$known" ] && ! grep -qwF "v$torch" <<<"$known"; then
      echo "op-plugin at this commit has no operators for torch $torch ($known)."
      echo "Until Ascend adds them, test an earlier nightly: --torch nightly-YYYYMMDD"
      exit 1
    fi
    BUILD_WITHOUT_SHA=1 bash ci/build.sh --python={{ python }} --disable_torchair --disable_rpc
  # These two parts have submodules of their own on other hosts.
  skip_submodules: [third_party/Tensorpipe, third_party/torchair/torchair]
  # The limits are the versions of Ascend's own builds. setup.py imports a module that wheel will remove.
  build_requires: [auditwheel, cmake, ninja, numpy, packaging, patchelf, pyyaml, setuptools<=81.0.0, wheel<=0.45.1]
  source_torch: ">=2.13.0.dev0,<2.16.0.dev0"
contract:
  fallback_warning: The operator '(.+?)' is not currently supported on the NPU backend and will fall back
# The .postN part of a torch_npu release selects the CANN version.
releases:
  - when: {cann: 9.1.0}
    torch: {2.12.0: 2.12.0, 2.11.0: 2.11.0, 2.10.0: 2.10.0.post4, 2.9.0: 2.9.0.post6, 2.7.1: 2.7.1.post8}
  - when: {cann: 9.1.0}
    torch: {2.14.0: 2.14.0, 2.13.0: 2.13.0}
  - when: {cann: 9.0.0}
    torch: {2.10.0: 2.10.0.post2, 2.9.0: 2.9.0.post2, 2.8.0: 2.8.0.post4, 2.7.1: 2.7.1.post4}
  - when: {cann: 9.0.0}
    torch: {2.12.0: 2.12.0, 2.11.0: 2.11.0}
    note: Ascend lists this torch_npu for CANN 9.1.0, and says nothing of it on 9.0.0
  - when: {cann: 8.5.0}
    torch: {2.9.0: 2.9.0, 2.8.0: 2.8.0.post2, 2.7.1: 2.7.1.post2, 2.6.0: 2.6.0.post5}
  - when: {cann: 8.3.rc1}
    torch: {2.8.0: 2.8.0, 2.7.1: 2.7.1, 2.6.0: 2.6.0.post3, 2.1.0: 2.1.0.post17}
toolkit: sed -n 's/^version=//p' "$ASCEND_TOOLKIT_HOME"/*-linux/ascend_toolkit_install.info | head -n 1
log_variable: ASCEND_PROCESS_LOG_PATH
fatal:
  - The process exits for this inner error
  - UCE ERROR
  - HBM MULTI BIT ECC ERROR
  - SUSPECT MEM ERROR
  - SUSPECT REMOTE ERROR
  - HCCS LINK ERROR
  - HCCL OP RETRY FAILED
  - EZ9999
  - EE9999
  - EZ1009
host:
  node: /dev/davinci{chip}
  chips_per_module: "{{ 2 if chip.lower() == 'a3' else 1 }}"
  nodes: [/dev/davinci_manager, /dev/hisi_hdc]
  optional_nodes: [/dev/devmm_svm, /dev/uburma/*, /dev/ummu/*]  # the 950 has the last two, others the first
  mounts:
    - /usr/local/dcmi
    - /usr/local/bin/npu-smi
    - /usr/local/Ascend/driver/lib64
    - /usr/local/Ascend/driver/version.info
    - /etc/ascend_install.info
  optional_mounts:  # what Ascend's container runtime adds for the 950
    - /usr/lib64/libummu*
    - /usr/lib64/liburma*
    - /usr/lib64/urma
    - "{{ '/usr/lib64/libnl*' if chip == '950' else '' }}"
    - /etc/hccl_rootinfo.json
    - /usr/local/Ascend/driver/topo
  groups: HwHiAiUser
  driver:  # A pod may have npu-smi and lack the file.
    file: /usr/local/Ascend/driver/version.info
    command: [npu-smi, info]
    pattern: '^(?:Version=|\| npu-smi .*Version: )([^\s|]+)'
  status: [npu-smi, info]
  status_format: npu-smi
  visible: ASCEND_RT_VISIBLE_DEVICES
  port_variable: HCCL_IF_BASE_PORT
  resource: "huawei.com/{{ {'310p': 'Ascend310P', '950': 'npu'}.get(chip.lower(), 'Ascend910') }}"
  runner_labels: [self-hosted, npu]
  missing: Install the Ascend driver and firmware until `npu-smi info` lists the chips.
