"""Communication between processes, over MPI. mpi4py loads with the first process group."""

from opweave.distributed import device_mesh, fsdp, nn, tensor
from opweave.distributed.backends import (
    Backend,
    get_default_backend_for_device,
    is_available,
    is_backend_available,
    is_gloo_available,
    is_mpi_available,
    is_nccl_available,
    is_torchelastic_launched,
    is_ucc_available,
    is_xccl_available,
)
from opweave.distributed.buckets import GradBucket
from opweave.distributed.collectives import (
    all_gather,
    all_gather_into_tensor,
    all_gather_single,
    all_reduce,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    monitored_barrier,
    reduce,
    reduce_scatter,
    reduce_scatter_single,
    reduce_scatter_tensor,
    scatter,
)
from opweave.distributed.device_mesh import DeviceMesh, init_device_mesh
from opweave.distributed.errors import DistBackendError, DistError
from opweave.distributed.groups import (
    GroupMember,
    ProcessGroup,
    default_pg_timeout,
    destroy_process_group,
    get_backend,
    get_global_rank,
    get_group_rank,
    get_node_local_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    group,
    init_process_group,
    is_initialized,
    new_group,
    new_subgroups,
    new_subgroups_by_enumeration,
)
from opweave.distributed.objects import (
    all_gather_object,
    broadcast_object_list,
    gather_object,
    recv_object_list,
    scatter_object_list,
    send_object_list,
)
from opweave.distributed.pairs import P2POp, batch_isend_irecv, irecv, isend, recv, send
from opweave.distributed.reductions import ReduceOp
from opweave.distributed.work import Work
