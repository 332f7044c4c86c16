"""Capture a plan's pieces as CUDA graphs."""

import torch

from fusee.program.binding import Action, Piece


class GraphSet:
    """Graphs that share one memory pool. That is safe because nothing they allocate outlives a replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, pieces: list[Piece]) -> list[Action]:
        """The same work as fewer calls. The current stream must be the one that the pieces launch on."""
        return [action for piece in pieces for action in ([self._graph(piece)] if piece.capturable else piece.actions)]

    def close(self) -> None:
        while self.graphs:
            self.graphs.pop().reset()

    def _graph(self, piece: Piece) -> Action:
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        # cuBLAS's workspace must come from the graphs' own pool: torch's shared one may be freed while they live.
        release_blas_workspaces()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for action in piece.actions:
                action()
        finally:
            graph.capture_end()
            release_blas_workspaces()
        return graph.replay


def release_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()
