from support import start

RECEIVER = """
    import torch, torch_npu
    from npud.weight_sync import BucketedWeightReceiver
    def show(pairs, is_last):
        for name, tensor in pairs:
            print(name, tensor.device, int(tensor.cpu().sum()), end=" ")
    rank = int(sys.argv[1])
    receiver = BucketedWeightReceiver("channel", f"npu:{rank}", rank=rank, receivers=2, timeout=60)
    receiver.receive_weights(show)
"""


def test_receivers_on_the_senders_chip_and_on_another_get_npu_tensors(npud_daemon):
    import torch

    from npud.weight_sync import BucketedWeightSender

    sizes = {"a": 200_000, "b": 100_000, "large": 300_000, "c": 5}
    with start(RECEIVER, 0) as beside, start(RECEIVER, 1) as other:
        sender = BucketedWeightSender("channel", 1, receivers=2, timeout=60)
        sender.send_weights((name, torch.ones(size).npu()) for name, size in sizes.items())
        for rank, receiver in enumerate([beside, other]):
            expected = "".join(f"{name} npu:{rank} {size} " for name, size in sizes.items())
            assert receiver.stdout.read() == expected
