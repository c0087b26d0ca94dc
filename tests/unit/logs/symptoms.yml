# For each kind of signature, lines in the programs' own wording, with made-up names and numbers.
shm-full:
  - "gpu2:21:25 [1] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device"
  - "gpu2:21:25 [0] misc/shmutils.cc:88 NCCL WARN Error: failed to extend /dev/shm/nccl-Ab12 to 9637892 bytes"
  - "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory."
  - "OSError: [Errno 28] No space left on device: '/dev/shm/batch'"
  - "RuntimeError: unable to write to file </torch_12_34_0>: No space left on device (28)"
disk-quota: ["OSError: [Errno 122] Disk quota exceeded: '/home/ann/a.pt'"]
disk-full: ["OSError: [Errno 28] No space left on device: '/ckpt/a b.pt'", "OSError: [Errno 28] No space left on device"]
save-failed: ["RuntimeError: [enforce fail at inline_container.cc:769] . PytorchStreamWriter failed writing file data/3: file write failed"]
checkpoint-damaged:
  - "RuntimeError: unexpected EOF, expected 4096 more bytes. The file might be corrupted."
  - "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"
storage-fault: ["OSError: [Errno 116] Stale file handle"]
gpu-out-of-memory: ["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."]
memlock: ["gpu1:5:9 [0] misc/ibvwrap.cc:262 NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"]
host-out-of-memory:
  - "[81.2] Memory cgroup out of memory: Killed process 812 (pt_main_thread) total-vm:9kB"
  - "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed."
  - "      Reason:       OOMKilled"
too-many-files: ["RuntimeError: received 0 items of ancdata"]
gpu-lost:
  - "NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus."
  - "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"
gpu-hardware: ["RuntimeError: CUDA error: uncorrectable ECC error encountered", "NVRM: Xid (PCI:0000:3b:00): 48, pid=3, DBE"]
driver-mismatch: ["Failed to initialize NVML: Driver/library version mismatch"]
compat-library: ["RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 804: forward compatibility was attempted on non supported HW"]
gpus-revoked: ["Failed to initialize NVML: Unknown Error"]
driver-too-old: ["RuntimeError: The NVIDIA driver on your system is too old (found version 11040)."]
no-kernel-image: ["RuntimeError: CUDA error: no kernel image is available for execution on the device"]
fabric-manager: ["RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"]
driver-not-loaded: ["NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."]
no-gpu-runtime: ['docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]].']
wrong-gpu-number: ["ValueError: No slot '4' specified on host 'localhost'", "RuntimeError: CUDA error: invalid device ordinal"]
shared-gpu: ["Duplicate GPU detected : rank 0 and rank 4 both on CUDA device 1a000"]
gpu-busy: ["RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"]
no-gpu: ["RuntimeError: No CUDA GPUs are available"]
device-assert: ["RuntimeError: CUDA error: device-side assert triggered"]
cuda-fault: ["RuntimeError: CUDA error: an illegal memory access was encountered"]
setup-failed: ["gpufab: the set-up line failed with code 2"]
missing-module: ["ModuleNotFoundError: No module named 'flash_attn'", "/usr/bin/python3: No module named torch"]
missing-library: ["ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory"]
no-compiler: ["RuntimeError: Failed to find C compiler. Please specify via CC environment variable."]
wrong-build: ["ImportError: /opt/x/ext.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"]
missing-program: ["/gpufab/kit/enter.sh: 49: exec: horovodrun: not found", "bash: torchrun: command not found"]
missing-launcher: ["gpufab: the image has no deepspeed. Install it with --requirements, or use an image that has it."]
missing-command: ["bash: x: command not found", "./run.sh: line 3: tool-cli: command not found", "/bin/sh: 1: x: not found", "/usr/bin/env: 'zsh': No such file or directory"]
missing-script: ["bash: line 1: ./run.sh: No such file or directory", "bash: scripts/run.sh: No such file or directory", "sh: 1: ./run.sh: not found"]
not-executable: ["bash: line 1: ./run.sh: Permission denied"]
missing-file: ["FileNotFoundError: [Errno 2] No such file or directory: '/data/train set.json'"]
no-permission: ["PermissionError: [Errno 13] Permission denied: '/data/out'"]
unused-parameters: ["RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one."]
mismatched-collectives:
  - "gpu1:5:9 [0] transport/net_socket.cc:424 NCCL WARN NET/Socket : message truncated : receiving 1048576 bytes instead of 65536"
  - "message truncated : receiving 1048576 bytes instead of 65536"
  - "  what():  [enforce fail at ../third_party/gloo/gloo/transport/tcp/pair.cc:446] op.preamble.length <= op.nbytes. 64 vs 8"
  - "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: x"
no-launcher: ["ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK expected, but not set"]
too-few-slots: ["There are not enough slots available in the system to satisfy the 24"]
port-taken:
  - "RuntimeError: The server socket has failed to bind to [::]:29500 (errno: 98 - Address already in use)."
  - "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address. port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use"
loopback-name: ["RuntimeError: [../gloo/transport/tcp/pair.cc:799] connect [127.0.1.1]:60817: Connection refused"]
wrong-interface: ["WARNING: An invalid value was given for btl_tcp_if_include.  This\nExit code:    1"]
host-key-changed: ["@    WARNING: REMOTE HOST IDENTIFICATION HAS CHANGED!     @\nHost key verification failed."]
host-key-unknown: ["The authenticity of host 'gpu9 (192.0.2.9)' can't be established."]
ssh-key-refused: ["root@gpu2: Permission denied (publickey,password).", "Permission denied (publickey,password)."]
ssh-unreachable: ["ssh: connect to host gpu2 port 12345: Connection refused"]
ssh-dropped: ["paramiko.ssh_exception.SSHException: Error reading SSH protocol banner"]
unknown-name: ["ssh: Could not resolve hostname host24: Name or service not known"]
mpi-no-route: ["[gpu1][[4,1],0][btl_tcp_endpoint.c:803:mca_btl_tcp_endpoint_complete_connect] connect() to 172.17.0.1 failed: No route to host (113)"]
no-route:
  - "gpu1:5:9 [0] include/socket.h:406 NCCL WARN Connect to 192.0.2.7<54263> failed : No route to host"
  - "RuntimeError: The client socket has failed to connect to gpu1:29500 (errno: 113 - No route to host)."
no-connection: ["gpu1:5:9 [0] misc/socket.cc:483 NCCL WARN socketStartConnect: Connect to fe80::1%ib1<17943> failed : Software caused connection abort"]
rdma-access: ["gpu1:5:9 [0] transport/net_ib.cc:100 NCCL WARN NET/IB : mlx5_0:1 Got async event : local access violation work queue error"]
rdma-failed: ["gpu1:5:9 [4] ib_plugin.c:1615 NCCL WARN NET/IB : Got completion from peer 192.0.2.7<54862> with status=12 vendor err 129"]
registry-untrusted:
  - 'Get "https://192.0.2.1:5000/v2/": http: server gave HTTP response to HTTPS client'
  - 'Get "https://gpu1:5000/v2/": tls: failed to verify certificate: x509: certificate signed by unknown authority'
  - 'Head "https://gpu1:5000/v2/train/manifests/latest": x509: certificate is valid for gpu2, not gpu1'
image-missing: ["Error response from daemon: manifest for a/b:c not found: manifest unknown"]
apt-signed-by: ["E: Conflicting values set for option Signed-By regarding source https://example.org/deb /"]
apt-locked: ["E: Could not get lock /var/lib/dpkg/lock-frontend - open (11: Resource temporarily unavailable)"]
not-a-key: ["gpg: no valid OpenPGP data found."]
source-blocked: ["curl: (35) OpenSSL SSL_connect: Connection reset by peer in connection to nvidia.github.io:443"]
time-limit: ["slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"]
preempted: ["slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***"]
node-failed: ["srun: error: Node failure on gpu7"]
hang-up: ["torch.distributed.elastic.multiprocessing.api.SignalException: Process 8665 got signal: 1"]
killed: [Killed, "run.sh: line 28:  8156 Killed                  python3 main.py"]
arithmetic-fault: ["GPU 0: NVIDIA H200\nFloating point exception (core dumped)"]
h20-cublas: ["on H20: Floating point exception", "GPU 0: NVIDIA H20\nFloating point exception (core dumped)"]
gpu-xid: ["NVRM: Xid (PCI:0000:3b:00): 31, pid=4, MMU Fault\nRuntimeError: CUDA error: unspecified launch failure"]
bus-error: ["srun: error: gpu3: task 289: Bus error"]
segfault: ["mpirun noticed that process rank 7 with PID 0 on node gpu2 exited on signal 11 (Segmentation fault)."]
illegal-instruction: [Illegal instruction (core dumped)]
horovod-stall: ["[2026-01-01 00:00:00.1: W horovod/common/operations.cc:588] HorovodBroadcast_bias_0 [missing ranks: 1]"]
collective-timeout: ["RuntimeError: [../gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete"]
late-start: ["torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 2/3 clients joined."]
no-rendezvous: ["torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection to the C10d store has failed."]
lost-peer: ["RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.7]:4242"]
nccl-error: ["RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:825, unhandled system error, NCCL version 2.7.8"]
stopped: ["torch.distributed.elastic.multiprocessing.api.SignalException: Process 8665 got signal: 15"]
