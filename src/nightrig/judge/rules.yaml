# The first rule that matches names a group's cause. Rules in a project's triage.yaml come before these.
rules:
  - name: out of memory
    category: crash
    outcome: crashed
    match: (?m)^out of memory$
    hint: The kernel killed the process for its use of host memory. Run fewer jobs at once, or raise `memory` in nightrig.yaml.
  - name: no shared memory
    category: environment
    outcome: [failed, error, crashed]
    match: ['(?:out of|insufficient|unable to allocate) shared memory', 'DataLoader worker .* signal: Bus error', '(?ms)DataLoader worker .*^SIGBUS$', '(?:</torch_|/dev/shm/).*No space left', 'creating shared memory segment']
    hint: /dev/shm is full. Raise `shm_size` in nightrig.yaml, or use fewer DataLoader workers.
  - name: early exit
    category: crash
    outcome: crashed
    match: (?m)^exit \d+$
    hint: The test ended the whole process, as os._exit() or exit() in native code does.
  - name: crash
    category: crash
    outcome: crashed
    hint: The stacks are in the crash's folder, and `nightrig debug` opens its core.
  - name: job timeout
    category: timeout
    outcome: [timeout, not_run, failed, error]
    match: \(timeout\.job\)
    hint: The whole job ran out of time, so this test may not be the slow one. Raise the suite's `timeout.job`, or use more shards.
  - name: timeout
    category: timeout
    outcome: [timeout, not_run, failed, error]
    match: at the limit of \S+ s \((?P<limit>timeout\.\w+)\)
    hint: The stacks show where it stood. If it was only slow, raise the suite's `{limit}`.
  - name: timeout
    category: timeout
    outcome: timeout
    match: ["the suite's own time limit", 'Failed: Timeout']
    hint: The suite's own time limit ran out, such as that of pytest-timeout. It is set in the suite's source or arguments.
  - name: timeout
    category: timeout
    outcome: timeout
    hint: The stacks show where it stood. If it was only slow, raise the suite's `timeout.test`.
  - name: not run
    category: unknown
    outcome: not_run
    hint: The job stopped first. Its other failures say why.

  # nightrig's own checks of operators.
  - name: wrong shape or dtype
    category: numerics
    match: 'wrong result on \S+ in (?P<operator>.+?): .*the (?:shape|dtype) is '
    hint: The result of {operator} has another shape or dtype than on the CPU. The message names a script that shows it.
  - name: NaN
    category: numerics
    match: 'wrong result on \S+ in (?P<operator>.+?): .*(?:, is \(?-?(?:nan|inf)|NaN in \d)'
    hint: "{operator} gives NaN or infinity where the CPU does not. The message names a script that shows it."
  - name: wrong gradient
    category: numerics
    match: 'wrong result on \S+ in (?P<operator>.+?): gradient'
    hint: The gradient of {operator} is wrong, so look at its backward kernel. The message names a script that shows it.
  - name: wrong result
    category: numerics
    match: 'wrong result on \S+ in (?P<operator>.+?): '
    hint: "{operator} differs from the CPU by more than rounding explains. The message names a script that shows it."
  - name: wrong collective
    category: numerics
    match: 'wrong values on (?P<ranks>ranks? [\d, -]+) after (?P<check>\w+)'
    hint: After {check}, the values on {ranks} differ from the CPU's. If it is always the same rank, check its chip and its links.
  - name: too few chips
    category: environment
    match: '(?m)^(?:Failed: )?(?:skipped for )?too few chips: '
    hint: Give the job more chips with the axis `devices`, or leave the test out.
  - name: fallback to gloo
    category: device
    match: (?m)^the ranks fell back to
    hint: The test passed without the device's own collectives. Suites do that when the job has too few chips, so check `devices`.
  - name: slower
    category: device
    match: exceeds the allowed slowdown
    hint: A workload is slower than its reference allows. Check that nothing else used the chip, and look for a fallback to the CPU.
  - name: unusable device
    category: device
    match: can neither add nor multiply|torch sees no accelerator
    hint: The simplest operators fail, so nothing could be checked. `nightrig doctor` checks the host and its chips.

  # The environment
  - name: missing library
    category: environment
    match: (?P<library>lib(?:GL|xcb|gthread-2\.0|glib-2\.0)\.so[.\d]*)\W+cannot open
    hint: "{library} is missing: add `libgl` to the suite's `system:` list."
  - name: missing library
    category: environment
    match: ["cannot load library '[^']*libsndfile", 'libsndfile\.so[.\d]*: cannot open', sndfile library not found]
    hint: "libsndfile is missing: add `libsndfile` to the suite's `system:` list."
  - name: missing toolkit library
    category: environment
    match: (?P<library>lib(?:ascend_hal|drvdsmi_host|dcmi)[\w.+-]*)\W+cannot open
    hint: "{library} is part of the host's Ascend driver. Check that the driver is installed, and that `host.mounts` in the profile names its lib64 folder."
  - name: missing toolkit library
    category: environment
    match: (?P<library>lib(?:hccl|ascend|acl_|ge_|graph\.|opapi)[\w.+-]*)\W+cannot open
    hint: "{library} is part of CANN, Ascend's toolkit, which this job does not find. Use one of Ascend's CANN images as the base image, or install CANN on the host for `--runtime local`. The profile's `activate` must name its set_env.sh."
  - name: missing toolkit library
    category: environment
    match: (?P<library>lib(?:cuda|cublas|cudnn|nccl|amdhip|rocblas|sycl|ze_)[\w.+-]*)\W+cannot open
    hint: "{library} comes with the device's toolkit or driver: check the profile's `base_image`, `activate` and mounts."
  - name: missing library
    category: environment
    match: ['(?P<library>lib[\w.+-]+): cannot open shared object', "cannot load library '(?P<library>[^']+)'"]
    hint: "{library} is missing: add the package that holds it to the suite's `system:` list."
  - name: mismatched builds
    category: environment
    match: [undefined symbol, 'operator torchvision::\w+ does not exist', "version `(?:GLIBC|GLIBCXX|CXXABI)_", Two accelerators cannot be used]
    hint: A compiled package was built for another torch or system. Take torch and its extensions from one index.
  - name: missing package
    category: environment
    match: ["No module named '(?P<module>[^']+)'", 'No package metadata was found for (?P<module>\S+)']
    hint: Add the package that provides `{module}` to the suite's `install:` list.
  - name: backend not loaded
    category: environment
    match: [Failed to load the backend extension, "module 'torch' has no attribute '(?:npu|sim)'", '\bnpu is not registered', 'Torch not compiled with \w+ enabled', 'Expected one of cpu, cuda,']
    hint: torch does not have this device. Look for the backend's import error, and for TORCH_DEVICE_BACKEND_AUTOLOAD=0.
  - name: backend does not load
    category: environment
    match: '(?m)^[\w.]+ does not load: '
    hint: The backend fails as it is imported. Its release may not fit this torch, and `nightrig doctor --contract` tries each line of its profile.
  - name: incompatible package
    category: environment
    match: "cannot import name '(?P<name>[^']+)' from '(?P<module>[^']+)'"
    hint: "`{module}` has no `{name}` in the locked version. Pin it in `install:`, or move the suite's `ref`."
  # transformers reports a refusal as "couldn't connect". Only the error before it names the model.
  - name: download refused
    category: environment
    match: "(?:\\b40[134] Client Error|Client error '40[134] ).*?://[^/\\s]+/(?P<name>\\S+?)/resolve/"
    hint: The server answered, but did not give `{name}`. Check that name and any mirror, and pass a token such as HF_TOKEN by `secrets` in nightrig.yaml.
  - name: download refused
    category: environment
    match: ['\b40[134] Client Error', 'HTTP Error 40[134]\b', "Client error '40[134] ", GatedRepoError|RepositoryNotFoundError]
    hint: The server answered, but did not give the file. Check its name, and pass a token such as HF_TOKEN by `secrets` in nightrig.yaml.
  - name: port in use
    category: environment
    match: '[Aa]ddress already in use|EADDRINUSE|Failed to bind the IP port|_Bind_IP_Port'
    hint: Another program, another shard or the test itself holds the port. Take it from MASTER_PORT, or let the system choose one.
  - name: too many open files
    category: environment
    match: Too many open files
    hint: The process reached its limit on open files. Look for files, sockets or DataLoaders that stay open, or raise `ulimit -n`.
  - name: network
    category: environment
    match: ['ConnectionError|ConnectionRefusedError|ConnectTimeout|ReadTimeout|ProxyError|SSLError|URLError|HTTPError|LocalEntryNotFoundError|OfflineModeIsEnabled', "Max retries exceeded|failure in name resolution|Name or service not known|Network is unreachable|couldn't connect to"]
    hint: A download failed. Check `network`, `ca_bundle` and the forwarded proxy and HF_* variables in nightrig.yaml.
  - name: network
    category: environment
    match: "(?:Module|Dataset) '(?P<name>[^']+)' doesn't exist on the (?:Hugging Face )?Hub"
    hint: "`{name}` could not be downloaded from Hugging Face. A mirror may hold only models. Check `network` and the forwarded proxy and HF_* variables in nightrig.yaml."
  - name: missing program
    category: environment
    match: '(?P<program>[\w.+-]{1,80}): command not found'
    hint: Add the package that provides `{program}` to the suite's `system:` or `install:` list.
  - name: missing file
    category: environment
    match: FileNotFoundError|No such file or directory
    hint: A relative path may start from the wrong working directory. Check the suite's `cwd`, and `source.only`.
  - name: gzip read as text
    category: environment
    match: can't decode byte 0x8b in position 1\b
    hint: A download arrived compressed and was read as text. A mirror, a proxy or an old client library does this.
  - name: no space
    category: environment
    match: No space left on device|Disk quota exceeded
    hint: Free disk space (`nightrig clean`), or raise `shm_size` in nightrig.yaml.
  - name: out of memory
    category: environment
    match: ["DefaultCPUAllocator: (?:can't allocate|not enough) memory", '\b(?:_Array)?MemoryError', 'killed by signal: Killed', terminated with signal SIGKILL]
    hint: The host ran out of memory, or a worker was killed, which usually means the same. Run fewer jobs at once, or raise `memory` in nightrig.yaml.
  - name: not permitted
    category: environment
    match: PermissionError|Read-only file system
    hint: A job may write to its source, HOME and the temporary folder. Check the mounts in nightrig.yaml.

  # The device
  - name: device out of memory
    category: device
    match: ['(?i)\b(?:NPU|CUDA|HIP|XPU|sim) (?:error: )?out of memory', OutOfMemoryError, 'ERR0\d006', '\bEL0004\b|(?:error code is|ret is) 207001\b', '_STATUS_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY', 'RESOURCE_EXHAUSTED: (?:Out of memory|Error allocating)']
    hint: Use a smaller batch or model, and check that no other program uses the chip.
  - name: unsupported operator
    category: device
    match: ["Could not run '(?P<operator>[^']+)' with arguments from", "[Oo]perator '(?P<operator>[^']+)' is not (?:currently )?(?:implemented|supported)"]
    hint: The backend has no kernel for {operator}. Implement it, or list the tests in the baseline.
  - name: unsupported operator
    category: device
    match: (?P<operator>\S+) does not have a deterministic implementation
    hint: The test asks for deterministic algorithms, and the backend has none for {operator}.
  - name: unsupported dtype
    category: device
    match: ["not implemented for '?(?P<dtype>\\w+)", '(?i)(?:not support|unsupported)[^\n]{0,40}?\b(?P<dtype>DT_\w+|b?float\d+|complex\d+|double|u?int\d+)']
    hint: A kernel does not take {dtype}. Add it to the backend, or list the tests in the baseline.
  - name: device mismatch
    category: device
    match: [Expected all tensors to be on the same device, 'Input type \(\S+\) and weight type \(\S+\) should be the same', 'Expected \w+ tensor, please check', "can't convert \\S+ device type tensor to numpy"]
    hint: A tensor stayed on another device. Look for a missing `.to(device)`, or for code that knows only CUDA.
  - name: device busy
    category: device
    match: ret is -80(?:20|05)|devices? (?:is/are|is|are) busy or unavailable
    hint: Another process or container holds the chip. `nightrig doctor` shows the chips.
  - name: hardware fault
    category: device
    match: UCE ERROR|ECC ERROR|SUSPECT (?:MEM|REMOTE) ERROR|HCCS LINK ERROR|uncorrectable ECC
    hint: The chip or its links reported a fault. Check its health, and leave it out with `--device-ids`.
  - name: unsupported operator
    category: device
    match: ['(?P<code>ERR0\d007)', '(?P<code>aclnn\w+) or \w+ not in libopapi']
    hint: torch_npu does not support this call with this CANN ({code}).
  # ERR99999 follows any uncaught Python exception, so it is left out.
  - name: Ascend error
    category: device
    match: ['\b(?P<code>E[ZEI]\d{4})\b', '\b(?P<code>ERR0\d{4})\b', 'call (?P<code>acl\w+) failed']
    hint: "{code}: CANN's own logs say more. Operators run asynchronously, so rerun with ASCEND_LAUNCH_BLOCKING=1 to find the right one."
  - name: CUDA error
    category: device
    match: CUDA error|CUBLAS_STATUS_|CUDNN_STATUS_|cuDNN error|NCCL error|device-side assert
    hint: Kernels run asynchronously, so rerun with CUDA_LAUNCH_BLOCKING=1 to find the right one.
  - name: HIP error
    category: device
    match: HIP error|hipError|HSA_STATUS_ERROR|miopenStatus
    hint: Kernels run asynchronously, so rerun with AMD_SERIALIZE_KERNEL=3 to find the right one.
  - name: XPU error
    category: device
    match: UR_RESULT_ERROR_|ZE_RESULT_ERROR_|PI_ERROR_|Native API failed
    hint: The Level Zero or SYCL runtime failed. Check that the driver fits the toolkit.
  - name: poisoned device
    category: device
    match: (?m)^poisoned device$
    hint: After this test the device computed wrong values in its process. The device's logs are in the crash's folder.

  # Numbers
  - name: nondeterminism
    category: numerics
    match: (?i)non-?determinis|not deterministic|not reentrant
    hint: Two runs on the same input differ. Look for atomics, uninitialised memory or a missing synchronisation.
  # The largest difference is finite, whatever else the message shows: beside a zero, the relative one is not.
  - name: accuracy
    category: numerics
    match: '(?i)absolute difference[\w ]*: \d'
    hint: &accuracy A result is outside its tolerance. `nightrig explain` looks for the operator that causes it.
  - name: wrong shape or dtype
    category: numerics
    match: The values for attribute '(?P<attribute>shape|dtype)' do not match
    hint: A result has another {attribute} than expected. No tolerance can change that.
  - name: NaN
    category: numerics
    match: ['(?i)\bnans?\b', '\bisnan\b', '(?i)absolute difference[\w ]*: inf\b|inf location mismatch', '(?i)non-?finite|not finite']
    hint: Look first at half precision, which many suites turn on by themselves. `nightrig explain` looks for the operator that causes it.
  - name: wrong gradient
    category: numerics
    match: Jacobian mismatch|GradcheckError
    hint: A backward kernel disagrees with its forward. `nightrig explain` looks for that kernel.
  - name: accuracy
    category: numerics
    match: ['(?:Tensor-likes|Scalars) are not (?:close|equal)|Not equal to tolerance|are not almost equal|Mismatched elements|\ballclose\b|within \d+ places| ± \d', '\d\.\d+(?:e-?\d+)? not (?:greater|less) than', 'assert -?\d+\.\d+(?:e-?\d+)? [<>]', 'assert tensor\(-?\d+\.[^()]*\) [<>]']
    hint: *accuracy

  - name: timeout
    category: timeout
    match: 'Failed: Timeout|TimeoutError|TimeoutExpired|Exceeded timeout'
    hint: The suite's own time limit ran out. A busy host does that too.

  # A parity check whose error no rule above knows.
  - name: unsupported operator
    category: device
    match: 'unsupported call on \S+ in (?P<operator>.+?): '
    hint: The backend does not support this call of {operator}. Implement it, or list the tests in the baseline.
  - name: operator error
    category: device
    match: '(?m)^(?:\w+: )?error on \S+ in .+?: '
    hint: The device raised an error for a call that the CPU accepts. The message shows the call.
