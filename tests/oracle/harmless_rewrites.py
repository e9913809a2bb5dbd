"""Other ways to write the same training. They are trained like any edit, and never taken on trust.

Each changes the script in place, and says what it did. It returns None if the script has no place for it.
"""

import ast
import random

from editable_script import Place, Script, quoted

EVALUATION = """
model.eval()
with torch.no_grad():
    print("mean output", model(inputs[:10]).mean().item())
model.train()
"""

CLEARING = [
    "for p in params:\n    p.grad = None",
    "model.zero_grad(set_to_none=False)",
    "for p in params:\n    if p.grad is not None:\n        p.grad.zero_()",
]


def multiply_by_reciprocal(script: Script, rng: random.Random) -> str | None:
    divisions = _operations(script, ast.Div)
    if not divisions:
        return None
    statement, node = rng.choice(divisions)
    script.replace(node, f"({ast.unparse(node.left)}) * (1 / ({ast.unparse(node.right)}))")
    return f"multiplied by a reciprocal in {quoted(statement)}"


def commute(script: Script, rng: random.Random) -> str | None:
    operations = _operations(script, ast.Mult) + _operations(script, ast.Add)
    if not operations:
        return None
    statement, node = rng.choice(operations)
    node.left, node.right = node.right, node.left
    return f"exchanged two operands in {quoted(statement)}"


def respell_backward(script: Script, rng: random.Random) -> str | None:
    place = _find(script, rng, ".backward()")
    if not place:
        return None
    loss = ast.unparse(place.statement.value.func.value)
    spellings = {
        "called torch.autograd.backward": f"torch.autograd.backward({loss})",
        "named the weighted loss": f"weighted = {loss}\nweighted.backward()",
        "gave backward a gradient that undoes a factor": f"(4 * ({loss})).backward(torch.tensor(0.25))",
    }
    description = rng.choice(list(spellings))
    place.put(spellings[description])
    return description


def respell_clearing(script: Script, rng: random.Random) -> str | None:
    place = _find(script, rng, ".zero_grad()")
    if not place:
        return None
    place.put(rng.choice(CLEARING))
    return f"cleared with {quoted(place.statement)}"


def all_reduce_asynchronously(script: Script, rng: random.Random) -> str | None:
    place = _find(script, rng, "dist.all_reduce(p.grad)")
    if not place:
        return None
    place.put("dist.all_reduce(p.grad, async_op=True).wait()")
    return "waited for an asynchronous all-reduce"


def print_mean_loss(script: Script, rng: random.Random) -> str | None:
    place = _find(script, rng, "step += 1")
    if not place:
        return None
    place.add_after("shown = loss.detach().clone()\ndist.all_reduce(shown)\nprint('loss', shown.item() / world)")
    return "printed the ranks' mean loss"


def print_gradient_norm(script: Script, rng: random.Random) -> str | None:
    place = _find(script, rng, "optimizer.step()")
    if not place:
        return None
    place.put("print('norm', nn.utils.clip_grad_norm_(params, math.inf))\noptimizer.step()")
    return "printed the gradient's norm, from a clip at infinity"


def evaluate(script: Script, rng: random.Random) -> str:
    script.epoch_loop.body += ast.parse(EVALUATION).body
    return "evaluated after each epoch"


def add_barrier(script: Script, rng: random.Random) -> str:
    script.epoch_loop.body += ast.parse("dist.barrier()").body
    return "waited at a barrier after each epoch"


def _operations(script: Script, kind: type) -> list[tuple[ast.stmt, ast.BinOp]]:
    operations = [found for found in script.expressions() if isinstance(found[1], ast.BinOp)]
    return [(statement, node) for statement, node in operations if isinstance(node.op, kind)]


def _find(script: Script, rng: random.Random, ending: str) -> Place | None:
    """A simple statement that ends so."""
    simple = [place for place in script.places() if not hasattr(place.statement, "body")]
    places = [place for place in simple if ast.unparse(place.statement).endswith(ending)]
    return rng.choice(places) if places else None


HARMLESS_REWRITES = dict.fromkeys(
    [
        multiply_by_reciprocal,
        commute,
        respell_backward,
        respell_clearing,
        all_reduce_asynchronously,
        print_mean_loss,
        print_gradient_norm,
        evaluate,
        add_barrier,
    ],
    1,
)
