# Further kernel modules to load now and at boot, such as [bnxt_re] for Broadcom's RoCE or [ib_ipoib].
rdma_modules: []

# GPUDirect RDMA. auto: dma-buf where the node has it, or else nvidia_peermem. peermem: always that. none: load nothing.
rdma_gpudirect: auto

# Whether this host runs OpenSM. An InfiniBand fabric needs one subnet manager, here or in a switch.
rdma_subnet_manager: false

# Whether devices keep names such as mlx5_0 when gpufab installs rdma-core, whose udev rule would rename them.
rdma_keep_names: true
