"""hotloop verify"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotloop import flags
from hotloop.display import terminal

if TYPE_CHECKING:
    from hotloop.agents.search.options import Options
    from hotloop.tools.judge import Certificate


@flags.settings(
    "device",
    "effort",
    "precision",
    "dtype",
    "mode",
    "frozen_weights",
    "cuda_graphs",
    *flags.TRAINING,
    "sandbox",
    "seed",
)
def verify(
    task: Annotated[str, typer.Argument(help="A task, as for optimize; or, alone, a certificate to check again.")],
    kernel: Annotated[Path | None, typer.Argument(help="A Python file that defines ModelNew.")] = None,
    inputs: flags.Inputs = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the certificate here.")] = None,
    json: flags.Json = False,
    **settings: Any,
) -> None:
    """Judge anyone's kernel. Exits 0 if it is accepted, and 1 if it is rejected.

    The kernel runs in a sandbox. The task, and the task inside a certificate, run as your own code.
    """
    if out and (out.is_dir() or not out.absolute().parent.is_dir()):
        terminal.fail(f"--out {out} must name a file in a folder that exists")
    if kernel is None:
        if not task.endswith(".json"):
            terminal.fail("give a task and a kernel, or one certificate (a .json file)")
        for name, value in (settings | {"inputs": inputs}).items():
            if name != "sandbox" and value not in (None, [], ()):
                terminal.fail(f"a certificate fixes its own {name.replace('_', ' ')}; leave the flag out")
    elif not kernel.is_file():
        terminal.fail(f"{kernel}: no such file")
    with terminal.working():
        options = flags.options(**settings)
        old, new = _recheck(task, options) if kernel is None else (None, _certify(task, kernel, inputs, options))
    fits = options.fits(new.verdict.peak_bytes, new.baselines.peak_bytes)
    if json:
        terminal.print_json(_fields(new, old, fits))
    else:
        terminal.say(*_lines(new, old, fits))
    if out:
        try:
            new.save(out)
        except OSError as error:
            terminal.fail(f"cannot write {out}: {error.strerror}")
    raise typer.Exit(0 if new.verdict.accepted else 1)


def _certify(spec: str, kernel: Path, inputs: list[str] | None, options: "Options") -> "Certificate":
    from hotloop.agents.search.machine import choose_device
    from hotloop.agents.search.workbench import open_trial
    from hotloop.tasks import load_task
    from hotloop.tools.judge import Judge
    from hotloop.tools.judge.certificate import read_text

    read_text(kernel)  # refuses an unreadable file before the baselines are paid for
    device = choose_device(options.device)
    task = load_task(spec, device=device, inputs=inputs or (), **options.of_task())
    with Judge(device, options.sandbox) as judge, open_trial(judge, task, options) as trial:
        return trial.certify(kernel)


def _recheck(path: str, options: "Options") -> tuple["Certificate", "Certificate"]:
    from hotloop.tools.judge import Certificate, Judge

    old = Certificate.load(path)
    old.check_hashes()
    if old.command:
        terminal.fail(f"{path} was judged on {old.task.world_size} ranks. To judge it again, run: {old.command}")
    if old.task.oracle == "original":
        from hotloop.tools.replay.launch_judge import LaunchJudge

        return old, LaunchJudge.recheck(old, options.sandbox)
    with Judge(old.device, options.sandbox) as judge:
        return old, judge.recheck(old)


def _changes(new: "Certificate", old: "Certificate") -> list[str]:
    before, now = ({"hardware": c.hardware, "verdict": c.verdict.outcome, **c.versions} for c in (old, new))
    return [f"{name} was {before.get(name)}, is {value}" for name, value in now.items() if before.get(name) != value]


def _fields(new: "Certificate", old: "Certificate | None", fits: bool) -> dict[str, Any]:
    verdict = new.verdict
    fields = {
        "accepted": verdict.accepted,
        "improved": verdict.improved and fits,
        **verdict.model_dump(mode="json"),
        "baseline": new.baselines.fastest,
        "baseline_us": verdict.baseline_us,
        "backward": bool(new.task.gradients),
        "baseline_peak_bytes": new.baselines.peak_bytes,
        "cuda_graphs": new.cuda_graphs,
        "degenerate": new.baselines.degenerate,
        **new.model_dump(mode="json", include={"hardware", "sandbox", "baselines", "strength", "not_checked"}),
    }
    return fields | ({"certified_speedup": old.verdict.speedup, "changes": _changes(new, old)} if old else {})


def _lines(new: "Certificate", old: "Certificate | None", fits: bool) -> list[str]:
    from hotloop.agents.search.result import peaks

    verdict, baselines = new.verdict, new.baselines
    lines = [f"{'accepted' if verdict.accepted else f'rejected ({verdict.outcome})'}: {verdict.reason}"]
    if baselines.degenerate:
        lines.append("degenerate: the task's output is constant, so no speedup is claimed")
    elif verdict.speedup and verdict.timing:
        interval = " ({:.2f} to {:.2f})".format(*verdict.timing.interval) if verdict.timing.interval else ""
        word = "improved" if verdict.improved and fits else "not improved"
        times = f"{verdict.median_us:.2f} us against {verdict.baseline_us:.2f} us"
        lines.append(f"{word}: {times}, {verdict.speedup:.2f}x {baselines.fastest}{interval}")
        others = {"eager": verdict.speedup_eager, "torch.compile": verdict.speedup_compile}
        ratios = [f"{ratio:.2f}x {name}" for name, ratio in others.items() if ratio]
        if verdict.roofline_share is not None:
            lines.append(f"  {', '.join(ratios)}; {verdict.roofline_share:.0%} of the roofline")
    if verdict.accepted and (memory := peaks(verdict.peak_bytes, baselines.peak_bytes, baselines.fastest)):
        lines.append(f"  {memory}{', which is over --max-memory' * (not fits)}")
    mode = f"{new.mode} mode, " if new.mode else ""
    how = ", as CUDA graphs" * new.cuda_graphs + ", forward plus backward" * bool(new.task.gradients)
    how += f", autocast to {new.task.autocast}" * bool(new.task.autocast)
    lines.append(f"on {new.hardware}{how}, precision {new.precision}, {mode}sandbox {new.sandbox}")
    width = max([9, *(len(case.name) for case in verdict.cases)])
    for case in verdict.cases:
        error = "" if case.rms_error is None else f"error {case.rms_error:.1e} against float64"
        lines.append(f"  {case.name:{width}} {case.status:8} {error}".rstrip())
    if new.strength:
        caught, missed = new.strength.caught, new.strength.missed
        lines.append(f"seeded faults caught: {len(caught)} of {len(caught) + len(missed)}")
        lines += [f"  missed: {fault}" for fault in missed]
    lines += [f"warning: {warning}" for warning in (*verdict.warnings, *baselines.warnings)]
    lines += ["not checked:", *(f"  {note}" for note in new.not_checked)]
    if old:
        claim = f", at {old.verdict.speedup:.2f}x" if old.verdict.speedup else ""
        lines += [f"certified on {old.issued:%Y-%m-%d}{claim}", *(f"  {change}" for change in _changes(new, old))]
    return lines
