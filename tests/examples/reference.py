"""Write `docs/reference.md` from the docstrings: python -m tests.examples.reference"""

import ast
import copy
import re

from tests.support import ROOT

PAGE = ROOT / "docs/reference.md"
INTRODUCTION = """\
<!-- Written from the docstrings by: python -m tests.examples.reference -->
# Reference

Names are imported from `looper`, unless a module is given. Durations are seconds or a `timedelta`.
"""
SECTIONS = {
    "The loop": "loop.Looper loop.AGAIN loop.run_all backoff.Backoff cli.script.main",
    "The claim": "delivery.helper.next_for_delivery delivery.claim.Claim "
    "delivery.claim.current_claim outbox.Outbox table.delivered.Flag table.delivered.Delete "
    "table.delivered.Clear table.limit.Limit reports.counts.Status "
    "reports.failures.Failure reports.failures.ErrorGroup reports.why.Explanation",
    "The worker": "worker.worker.Worker delivery.holder.Counts",
    "Tasks and schedules": "tasks.registry.task tasks.offloading.offload "
    "tasks.offloading.offload_many tasks.worker.TaskWorker tasks.status.task_status "
    "tasks.status.TaskStatus tasks.status.cancel tasks.schema.declare_tasks "
    "schedule.scheduler.Scheduler schedule.timing.every schedule.timing.cron",
    "Exceptions": "errors.Postpone errors.GiveUp errors.LooperError errors.ConfigError "
    "errors.ClaimLost tasks.at.AtError",
    "`looper.testing`": "testing.drain",
    "`looper.asyncio`": "asyncio.claims.next_for_delivery asyncio.claims.Claim "
    "asyncio.claims.Claims asyncio.claims.current_claim asyncio.testing.drain",
    "`looper.django`": "django.outboxes.outbox django.databases.database "
    "django.ledger.CreateLedger django.command.DaemonCommand",
    "`looper.django.admin` and `.web`": "django.admin.DeliveryAdmin django.web.urls",
    "`looper.web`": "web.application.app",
    "`looper.django.tasks`": "django.tasks.backend.Backend django.tasks.worker.Worker",
}
NOTES = {
    "`looper.asyncio`": "It also has `offload`, `offload_many`, `task_status` and `cancel`, "
    "which take the same arguments as those above, and are awaited."
}
# Where a class has no `__init__` of its own.
CONSTRUCTORS = {"outbox.Outbox": "table.spec.Spec"}
Function = ast.FunctionDef | ast.AsyncFunctionDef


def page():
    parts = [INTRODUCTION.rstrip()]
    for title, paths in SECTIONS.items():
        parts += [f"## {title}", NOTES.get(title)]
        for path in paths.split():
            parts += entry(path)
    return "\n\n".join(filter(None, parts)) + "\n"


def find(path):
    """The definition, and its docstring. Of overloads, the last is the one that runs."""
    module, _, name = path.rpartition(".")
    body = ast.parse((ROOT / "looper" / f"{module.replace('.', '/')}.py").read_text("utf-8")).body
    for node, after in reversed(list(zip(body, [*body[1:], None], strict=True))):
        if getattr(node, "name", None) == name:
            return node, ast.get_docstring(node)
        if isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith(name):
            return node, after.value.value
    raise LookupError(path)


def entry(path):
    name, (node, docstring) = path.rpartition(".")[2], find(path)
    parts = [f"### `{name}`"]
    if isinstance(node, Function):
        return [*parts, signature(name, node), prose(docstring)]
    if not isinstance(node, ast.ClassDef):
        return [*parts, prose(docstring)]
    made_by = find(CONSTRUCTORS.get(path, path))[0]
    init = [each for each in made_by.body if getattr(each, "name", "") == "__init__"]
    if init and (name not in ("Claim", "DaemonCommand", "Backend")):
        parts.append(signature(name, init[-1]))
    parts.append(prose(docstring))
    for each in node.body:
        if isinstance(each, Function) and not each.name.startswith("_") and ast.get_docstring(each):
            is_property = "property" in map(ast.unparse, each.decorator_list)
            shown = "" if is_property else f"({', '.join(parameters(each, typed=False))})"
            parts += [f"#### `{name}.{each.name}{shown}`", prose(ast.get_docstring(each))]
    return parts


def parameters(function, typed):
    """As they are written, with `*` and `/`, and without `self`."""
    given = copy.deepcopy(function.args)
    for each in ast.walk(given):
        if isinstance(each, ast.arg):
            each.annotation = each.annotation if typed else None
            if isinstance(each.annotation, ast.Constant):
                each.annotation = ast.Name(each.annotation.value)
    parts = re.split(r", (?=[*/]|\w+: )" if typed else ", ", ast.unparse(given))
    return [part for part in parts if part not in ("self", "") and (typed or part != "/")]


def signature(name, function):
    start = f"{'await ' * isinstance(function, ast.AsyncFunctionDef)}{name}("
    each = [part.replace("=", " = ", 1) for part in parameters(function, typed=True)]
    returned = ast.unparse(function.returns) if function.returns else "None"
    end = ")" if returned == "None" else f") -> {returned}"
    if len(line := f"{start}{', '.join(each)}{end}") > 90:
        line = "\n".join([start, *(f"    {part}," for part in each), end])
    return f"```text\n{line}\n```"


def prose(docstring):
    """Google's sections, as Markdown."""
    text = re.sub(r"\n {8}", " ", docstring or "")
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.M)
    text = re.sub(r"^(Returns|Raises):\n {4}", r"**\1:** ", text, flags=re.M)
    text = re.sub(r"^ {4}(\w+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"\n {4}", " ", text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
