"""The `doctor` command. Whatever needs torch runs in another process, since its import may fail."""

import dataclasses
from typing import Annotated

import typer

from graph_backend.cli import output
from graph_backend.cli.options import CacheDir, Json
from graph_backend.diagnosis import checks, self_test
from graph_backend.diagnosis.finding import ask
from graph_backend.settings import cache_root


def doctor(
    run_self_test: Annotated[
        bool, typer.Option("--self-test", help="Compile and reload a tiny model on this device.")
    ] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Check the installation, and say how to fix it."""
    facts = ask("probe")
    findings = [*checks.installation(facts), *checks.cache(cache_root(cache_dir))]
    if run_self_test and "compilers" in facts:
        for compiler in facts["compilers"]:
            output.tell(f"testing the compiler {compiler} on the {facts['device']}")
            findings += self_test.of_compiler(compiler, facts["device"], facts.get("devices", 1))
        if facts.get("operators"):
            output.tell("testing the fused operators")
            findings += self_test.of_operators()
    is_sound = all(finding.status != "broken" for finding in findings)
    if json:
        reports = list(map(dataclasses.asdict, findings))
        output.as_json({"ok": is_sound, "checks": reports, "system": checks.system(facts)})
    else:
        for finding in findings:
            output.say(f"{finding.status:8} {finding.name}: {finding.detail}")
            if finding.fix:
                output.say(f"{'':8} To fix it: {finding.fix}")
    if not is_sound:
        raise typer.Exit(1)
