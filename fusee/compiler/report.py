"""What a compilation did, in a page."""

from collections import Counter

from fusee.compiler.pipeline import Compilation
from fusee.compiler.printing import operation_name
from fusee.errors import gibibytes
from fusee.kernels.aten import Aten
from fusee.kernels.instructions import Bucket
from fusee.kernels.rotary import Rotary
from fusee.kernels.values import ANY, TOKENS
from fusee.program.program import plan_statements


def report(compilation: Compilation) -> str:
    program, target, plan = compilation.program, compilation.job.target, compilation.program.plan
    names = compilation.lineage.layer_statements()
    layer = [statement for statement in program.body if statement.output.name in names]
    operations = [operation for _, operation in program.body + program.tail]
    unfused = Counter(operation_name(each) for each in operations if isinstance(each, Aten | Rotary))
    token_bytes = sum(each.storage.bytes({ANY: 1}) for each in program.caches if not each.cross) / program.page_size
    lines = {
        "Target": f"sm_{target.architecture}" if target else "cpu",
        **({"Ranks": f"{program.ranks}; the figures below are for each"} if program.ranks > 1 else {}),
        "Limits": f"{program.max_model_len} tokens a request; {program.max_sequences} requests and "
        f"{program.max_tokens} tokens a step",
        "Fusions": ", ".join(f"{name} {count}" for name, count in compilation.matches if name != "clean"),
        "Operations": f"{len(compilation.lineage.traced)} traced, {len(operations)} left, {len(layer)} a layer",
        "Unfused": ", ".join(f"{name} {count}" for name, count in unfused.items()) or "none",
        "Memory": f"weights {gibibytes(program.weight_bytes)}, KV cache {token_bytes / 1024:.1f} KiB a token "
        f"({gibibytes(token_bytes * program.max_model_len)} for the longest request)",
    }
    if target and plan:
        counts = []
        for tokens in sorted({1, min(64, program.max_sequences)}):
            bucket = Bucket(target, {TOKENS: tokens}, program.max_sequences, True, plan.tuned)
            counts.append(f"{len(plan_statements(layer, bucket))} a layer at batch {tokens}")
        lines["Launches"] = ", ".join(counts)
        lines["Memory"] += f", activations {gibibytes(plan.arena_bytes)}"
        lines["Kernels"] = f"{len(plan.binaries)} for {len(plan.bodies) + len(plan.tails)} buckets"
        if "tune" in compilation.seconds:
            lines["Kernels"] += f"; tuning changed {len(plan.tuned)} tiles"
    lines["Time"] = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in compilation.seconds.items())
    return "".join(f"{name:<12}{text}\n" for name, text in lines.items())
