"""A PyTorch loop over clients and batches, without the overheads of DataLoader, Module and Optimizer."""

import functools

import torch

from benchmarks.contenders import torch_network
from benchmarks.contenders.base import Job, Platform, Trainer, Trial, Weights
from benchmarks.workloads import Workload


class Contender(Trainer):
    packages = ("torch",)

    def __init__(self, job: Job, device: str = "cpu") -> None:
        super().__init__(job)
        self.device, sizes = device, self.data.sizes.tolist()
        x, y = torch.from_numpy(self.data.x).to(device), torch.from_numpy(self.data.y).long().to(device)
        self.clients = list(zip(x.split(sizes), y.split(sizes), strict=True))

    def train(self, rounds: int) -> Weights:
        torch.manual_seed(self.seed)
        model = torch_network.to_tensors(self.start, self.device)
        local = [tensor.clone().requires_grad_() for tensor in model]
        # The same memory, outside autograd, so that no update needs a `no_grad` block.
        values = [tensor.detach() for tensor in local]
        for cohort in self.cohorts(rounds):
            mean, examples = [torch.zeros_like(tensor) for tensor in model], self.data.sizes[cohort].sum()
            for x, y in (self.clients[client] for client in cohort):
                torch._foreach_copy_(values, model)
                self._train_locally(local, values, x, y)
                torch._foreach_add_(mean, values, alpha=float(len(y) / examples))
            model = mean
        return torch_network.to_weights(model)

    def _train_locally(
        self, local: list[torch.Tensor], values: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor
    ) -> None:
        size = self.workload.batch_size
        for _ in range(self.workload.epochs):
            order = torch.randperm(len(y), device=self.device)
            for batch in zip(x.index_select(0, order).split(size), y[order].split(size), strict=True):
                gradients = torch.autograd.grad(torch_network.loss(local, *batch), local)
                torch._foreach_add_(values, gradients, alpha=-self.workload.lr)


def rounds(workload: Workload, kind: str) -> Trial:
    """The loop on a "cpu" or a "gpu", with products exact to float32, as fedjax_sim's are."""
    device = {"cpu": "cpu", "gpu": "cuda"}[kind]
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    data = workload.data()
    contender = functools.cache(lambda: Contender(Job(workload, data, workload.first_weights(), 0), device))
    stride = -(-len(data.y) // 500)
    x, y = torch.tensor(data.x[::stride], device=device), torch.tensor(data.y[::stride], device=device).long()
    name = torch.cuda.get_device_name() if x.is_cuda else f"cpu, {torch.get_num_threads()} thread(s)"
    return Trial(
        lambda count: contender().train(count),
        lambda weights: float(torch_network.loss(torch_network.to_tensors(weights, device), x, y)),
        Platform(kind, name, f"torch {torch.__version__}"),
    )
