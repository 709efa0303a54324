"""`nestling federate`."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from nestling.cli.inputs import Encoding
from nestling.cli.options import ConfigFile, Device, Model, Window, graft_settings, parse_assignments, parse_list
from nestling.cli.output import JsonFlag, print_json, print_tables, progress_bar, say
from nestling.cli.process import prepare_process
from nestling.errors import InputError
from nestling.outputs import PAGE, check_output_folder

if TYPE_CHECKING:
    from nestling.federated import Federation, Privacy
    from nestling.federated.site import SiteResult

app = typer.Typer(help="Train one graft at several sites, whose text stays where it is.", rich_markup_mode=None)

_RECIPE_KEYS = {"arms": list, "sizes": dict, "tune": dict}  # what an experiment's --config may hold besides the plan

Out = Annotated[Path, Option(metavar="DIR", help="The folder for the graft and the report.")]
Rounds = Annotated[int | None, Option(help="Rounds of one epoch each, instead of two epochs in 20 short rounds.")]
Steps = Annotated[int | None, Option(help="A site's steps in each of --rounds, which are then 2 by default.")]
Rate = Annotated[float | None, Option(help="The peak learning rate of the memory.")]
Method = Annotated[str | None, Option(help="fednl (the default), fedavg, fedprox, ffa_lora, fedssi or fedala.")]
Share = Annotated[str | None, Option(help="all (the default), or gates: LoRA then stays at each site.")]
Strategy = Annotated[str | None, Option(help="mean (the default), median, trimmed_mean, krum, multikrum or bulyan.")]
Quorum = Annotated[int | None, Option(help="Good replies that a round needs (a majority; a secure one needs 3).")]
Timeout = Annotated[float | None, Option(help="Seconds for a site to answer (3,600 by default).")]
Wait = Annotated[float | None, Option(help="Seconds to wait for the other side to connect (600 by default).")]
Seed = Annotated[int | None, Option(help="Fixes new weights and the order of examples.")]
Memory = Annotated[str | None, Option(help="gated_delta (the default), or the paper's mag, which suits --window none.")]
Lora = Annotated[int | None, Option(metavar="RANK", min=0, help="LoRA's rank (8 by default), or 0 for none.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Any other setting, such as epochs=2 or graft.sinks=1."),
]
Resume = Annotated[bool, Option("--resume", help="Go on after the last finished round in --out.")]
Alone = Annotated[bool, Option(help="Afterwards, train on the site's own files alone, to compare.")]
Epsilon = Annotated[float | None, Option(help="Clip and noise the updates, for this epsilon over all rounds.")]
Delta = Annotated[float | None, Option(help="The delta of --epsilon (1e-5 by default).")]
Clip = Annotated[float | None, Option(help="The length that --epsilon clips an update to (1 by default).")]
Secure = Annotated[
    bool | None,
    Option(help="Let the server learn only sums (the default with three sites or more, and --strategy mean)."),
]
ShareScores = Annotated[
    bool, Option("--share-scores", help="Show the server a site's own scores, in spite of secure aggregation.")
]


@app.command()
def local(
    model: Model,
    client: Annotated[list[Path], Option(metavar="FILE", help="One site's text, rows or folder. Repeatable.")],
    out: Out,
    rounds: Rounds = None,
    steps: Steps = None,
    lr: Rate = None,
    method: Method = None,
    share: Share = None,
    strategy: Strategy = None,
    quorum: Quorum = None,
    timeout: Timeout = None,
    seed: Seed = None,
    memory: Memory = None,
    window: Window = None,
    lora_rank: Lora = None,
    assignments: Settings = None,
    config: ConfigFile = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    clip: Clip = None,
    secure_aggregation: Secure = None,
    share_scores: ShareScores = False,
    alone: Alone = True,
    resume: Resume = False,
    port: Annotated[int, Option(help="The SuperLink's port on loopback (any free one by default).")] = 0,
    device: Device = "auto",
    one_process: Annotated[bool, Option("--one-process", help="A plain average, with no network.")] = False,
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a whole federation on this machine: a SuperLink, and a SuperNode for each client."""
    flags = {"rounds": rounds, "steps": steps, "lr": lr, "method": method, "share": share, "strategy": strategy}
    flags |= {"quorum": quorum, "timeout": timeout, "seed": seed, "secure_aggregation": secure_aggregation}
    options = _options(config, assignments, memory, window, lora_rank, flags)
    from nestling import federated

    options |= {"out": out, "privacy": _privacy(epsilon, delta, clip), "alone": alone, "resume": resume}
    if one_process:
        federation, results = federated.federate_directly(model, client, device=device, **options)
    else:
        options |= {"port": port, "share_scores": share_scores}
        federation, results = federated.federate_locally(model, client, device=device, **options)
    _print_federation(federation, results, out, as_json)


@app.command()
def server(
    model: Model,
    site: Annotated[list[Path], Option(metavar="KEY.pub", help="A site's public key, which names it. Repeatable.")],
    certificates: Annotated[Path, Option(metavar="DIR", help="The folder from `federate certificate`.")],
    out: Out,
    host: Annotated[str, Option(help="The address to listen at; 0.0.0.0 for all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port that sites connect to.")] = 8470,
    rounds: Rounds = None,
    steps: Steps = None,
    lr: Rate = None,
    method: Method = None,
    share: Share = None,
    strategy: Strategy = None,
    quorum: Quorum = None,
    timeout: Timeout = None,
    wait: Wait = None,
    seed: Seed = None,
    memory: Memory = None,
    window: Window = None,
    lora_rank: Lora = None,
    assignments: Settings = None,
    config: ConfigFile = None,
    secure_aggregation: Secure = None,
    resume: Resume = False,
    as_json: JsonFlag = False,
) -> None:
    """Serve a federation of other machines, over TLS. Needs nginx."""
    flags = {"rounds": rounds, "steps": steps, "lr": lr, "method": method, "share": share, "strategy": strategy}
    flags |= {"quorum": quorum, "timeout": timeout, "wait": wait, "seed": seed}
    flags |= {"secure_aggregation": secure_aggregation}
    options = _options(config, assignments, memory, window, lora_rank, flags)
    from nestling.federated import serve

    federation = serve(model, site, certificates=certificates, out=out, host=host, port=port, resume=resume, **options)
    _print_federation(federation, {}, out, as_json)


@app.command()
def client(
    model: Annotated[str, Argument(help="This site's copy of the pretrained model, or any graft of it.")],
    files: Annotated[list[Path], Argument(help="Documents, or tables of prompts and answers.")],
    server: Annotated[str, Option(metavar="HOST:PORT", help="The server's address.")],
    certificate: Annotated[Path, Option(metavar="FILE", help="The server's server.pem.")],
    key: Annotated[Path, Option(metavar="FILE", help="This site's private key, from `federate key`.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for this site's graft, and its log of what it sent.")],
    valid: Annotated[list[Path] | None, Option(metavar="FILE", help="Score on these, not on a tenth of FILES.")] = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    clip: Clip = None,
    require_secure_aggregation: Annotated[
        bool, Option("--require-secure-aggregation", help="Leave a federation that would see this site's update.")
    ] = False,
    share_scores: ShareScores = False,
    alone: Alone = True,
    wait: Wait = None,
    device: Device = "auto",
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Take part in a federation. Run it again after any stop."""
    _prepare()
    from nestling.federated import join, page

    options: dict[str, Any] = {"server": server, "certificate": certificate, "key": key, "out": out, "alone": alone}
    options |= {"valid": valid or (), "privacy": _privacy(epsilon, delta, clip), "device": device}
    options |= {"require_secure_aggregation": require_secure_aggregation, "share_scores": share_scores}
    if wait is not None:
        options["wait"] = wait
    result = join(model, files, **options)
    if as_json:
        print_json(asdict(result))
    else:
        print_tables([page.site_table({"this site": result})])
        say(f"The graft is in {out}, and sent.jsonl there lists all that was sent.")


@app.command()
def certificate(
    host: Annotated[list[str], Option(help="A name or an address by which sites reach the server. Repeatable.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for server.pem and server.key.")],
    days: Annotated[int, Option(help="How long it holds.")] = 365,
) -> None:
    """Make the server's certificate."""
    from nestling.federated import make_certificate

    say(f"Give {make_certificate(out, host, days)} to every site, and keep server.key to yourself.")


@app.command()
def key(out: Annotated[Path, Argument(metavar="FILE", help="The private key's file, named after the site.")]) -> None:
    """Make a site's key."""
    from nestling.federated import make_key

    say(f"Give {make_key(out)} to the server, and keep {out} to yourself.")


@app.command()
def experiment(
    name: Annotated[str, Argument(help="needles, mmlu, streaming or ablations.")],
    model: Model,
    files: Annotated[list[Path], Argument(help="Text for the training prompts; for mmlu, its folder of CSV files.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the results. Run again to resume.")],
    test: Annotated[list[Path] | None, Option(metavar="FILE", help="Other text, for the tests.")] = None,
    arms: Annotated[str | None, Option(help="What to compare: start,fednl,fedavg,central,alone,mag,...")] = None,
    paper: Annotated[bool, Option("--paper", help="The paper's numbers of examples and lengths.")] = False,
    size: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Such as rows=20 or tests.1024=5.")] = None,
    rounds: Annotated[int | None, Option(help="Rounds of one epoch, which some arms split into shorter ones.")] = None,
    lr: Rate = None,
    seed: Seed = None,
    window: Window = None,
    assignments: Settings = None,
    config: ConfigFile = None,
    device: Device = "auto",
    precision: Annotated[str, Option(help="Of the backbone: float32, int8, bfloat16 or auto.")] = "float32",
    encoding: Encoding = None,
    as_json: JsonFlag = False,
) -> None:
    """Run one of FedNL's experiments, with its baselines, in one process."""
    page = out / f"{name.lower()}.html"
    check_output_folder(out, {page.name: PAGE}, [*files, *(test or ()), config])
    flags = {"rounds": rounds, "lr": lr, "seed": seed}
    options = _options(config, assignments, None, window, None, flags, _RECIPE_KEYS)
    from nestling.federated.experiments import results as experiment_results
    from nestling.federated.experiments import run_experiment

    if arms:
        options["arms"] = parse_list(arms)
    options["sizes"] |= parse_assignments(size) or {}
    options |= {"out": out, "paper": paper, "precision": precision}
    with progress_bar() as update:
        results = run_experiment(name.lower(), model, files, test or (), device=device, progress=update, **options)
    experiment_results.write_report(page, results)
    if as_json:
        print_json(asdict(results))
    else:
        print_tables(experiment_results.tables(results))
        say(f"The report is {page}.")


def _prepare() -> None:
    prepare_process()
    logging.getLogger("nestling.federated").setLevel(logging.INFO)


def _options(
    config: Path | None,
    assignments: list[str] | None,
    memory: str | None,
    window: str | None,
    lora_rank: int | None,
    flags: dict[str, Any],
    other_keys: Mapping[str, type] | None = None,
) -> dict[str, Any]:
    """The plan's settings, the graft's under "graft", and `other_keys`, which are empty if not given."""
    _prepare()
    from nestling.federated import Plan
    from nestling.training.config_file import merged, plain_keys, read_config_file

    plan = merged(read_config_file(config) if config else {}, plain_keys(parse_assignments(assignments) or {}))
    graft = plan.pop("graft", {})
    if not isinstance(graft, dict):
        raise InputError("graft must be a table of settings, as in --set graft.sinks=1")
    others = {}
    for name, kind in (other_keys or {}).items():
        others[name] = plan.pop(name, kind())
        if not isinstance(others[name], kind):
            raise InputError(f"{name} must be a {'list' if kind is list else 'table'}, not {others[name]!r}")
    graft |= graft_settings(window, None, None, None)
    if lora_rank is not None:
        graft["lora_rank"] = lora_rank or None
    if memory is not None:
        graft["memory"] = None if memory.lower() == "none" else memory.lower()
    plan |= {name: value for name, value in flags.items() if value is not None}
    Plan.of(**plan)
    return plan | others | {"graft": graft}


def _privacy(epsilon: float | None, delta: float | None, clip: float | None) -> "Privacy | None":
    from nestling.federated import Privacy

    given = {name: value for name, value in (("delta", delta), ("clip", clip)) if value is not None}
    if epsilon is None and given:
        raise InputError(f"--{min(given)} needs --epsilon")
    return None if epsilon is None else Privacy(epsilon, **given)


def _print_federation(federation: "Federation", results: "dict[str, SiteResult]", out: Path, as_json: bool) -> None:
    from nestling.federated import page

    if as_json:
        totals = {"bytes_sent": federation.bytes_sent, "bytes_received": federation.bytes_received}
        print_json(asdict(federation) | totals | {"sites": {name: asdict(one) for name, one in results.items()}})
        return
    print_tables([*page.tables(federation), *([page.site_table(results)] if results else [])])
    plan = federation.terms.plan
    own = ", and each site has a graft of its own" if plan.share == "gates" or plan.personal_steps else ""
    say(f"The graft and report.html are in {out}{own}.")
