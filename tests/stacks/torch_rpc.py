"""One of two workers of PyTorch RPC, which may use only TensorPipe's ibv transport.

Usage: torch_rpc.py RANK FILE. The workers meet through FILE. Each calls the other, and checks
the tensors that come back.
"""

import sys

import torch
from torch.distributed import rpc


def main(rank: int, meeting_file: str) -> None:
    # The basic channel sends tensors through the transport. The others would bypass the device.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{meeting_file}",
        num_worker_threads=2,
        _transports=["ibv"],
        _channels=["basic"],
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    peer = f"worker{1 - rank}"
    torch.manual_seed(rank)

    # The last size is larger than the transport's ring buffer.
    for count in (1, 5001, 1 << 20):
        pairs = [torch.randint(1 << 60, (2, count)).unbind() for _ in range(3)]
        pairs = [(a.clone(), b.clone()) for a, b in pairs]
        futures = [rpc.rpc_async(peer, torch.add, args=pair) for pair in pairs]
        for (a, b), future in zip(pairs, futures):
            assert torch.equal(future.wait(), a + b), f"a sum of {count} elements"
        a, b = pairs[0]
        reference = rpc.remote(peer, torch.bitwise_xor, args=(a, b))
        assert torch.equal(reference.to_here(), a ^ b), f"an RRef of {count} elements"
        del reference

    rpc.shutdown()
    print(f"All results of rank {rank} are right")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
