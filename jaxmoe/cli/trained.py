"""The commands that use a trained model: `jaxmoe eval`, `generate` and `export`."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from jaxmoe.errors import UsageError, check_choice, printable
from jaxmoe.utils.units import format_mesh, parse_mesh_sizes

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from jaxmoe.experiments.trained.completion import Prompt
    from jaxmoe.experiments.trained.evaluation import Evaluation
    from jaxmoe.experiments.trained.preferences import PairEvaluation


def _parse_step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise BadParameter(f"Give a step's number or best, not {text!r:.40}.")
    return text if text == "best" else int(text)


RunOrModel = Annotated[
    str, Argument(metavar="RUN|MODEL", help="A run's folder, a Hugging Face folder or a hub name.")
]
Step = Annotated[
    Any,
    Option(
        metavar="N|best",
        parser=_parse_step,
        help="A run's checkpoint. By default the newest, or the best if the run stopped early.",
    ),
]
Revision = Annotated[
    str | None, Option(metavar="REV", help="A hub model's branch, tag or commit. By default main.")
]
MeshSizes = Annotated[
    str | None, Option(metavar="SIZES", help="data=2,expert=4 or 2x4; -1 stands for the rest.")
]
CpuDevices = Annotated[
    int | None, Option(metavar="N", help="Simulate N CPU devices, and use no accelerator.")
]
DataPaths = Annotated[
    list[str],
    Option(metavar="PATH", help="A file, a folder, a glob or a hub name. May be repeated."),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="precision, kernel, lora.quantize, lora.offload, or a key like data.seq_len.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def say(line: str) -> None:
    """Print a line to standard error, away from the result."""
    print(printable(line), file=sys.stderr)


def start(
    model: str,
    step: Step,
    revision: str | None,
    mesh: str | None,
    cpu_devices: int | None,
    *,
    splits_rows: bool = False,
) -> "tuple[Mesh, str | None]":
    """Start JAX. Return the mesh for `model`, and its commit if it is on the hub.

    Only a command that `splits_rows` accepts context parallelism.
    """
    from jaxmoe.distributed.devices import use_whole_gpus
    from jaxmoe.experiments.trained.loading import command_mesh, commit_of
    from jaxmoe.utils.caches import keep_compiled_programs

    if mesh:
        _refuse_unused_axes(mesh, splits_rows)
    use_whole_gpus()
    keep_compiled_programs()
    commit = commit_of(model, step, revision)
    return command_mesh(model, step, commit, mesh, cpu_devices, say), commit


def _refuse_unused_axes(mesh: str, splits_rows: bool) -> None:
    data, expert, context, pipeline = parse_mesh_sizes(mesh)
    fix = f"Use --mesh {format_mesh(data, expert, context if splits_rows else 1)}."
    if pipeline > 1:
        raise UsageError(f"A pipeline is for training, where it saves gathering weights. {fix}")
    if context > 1 and not splits_rows:
        raise UsageError(f"Generation adds one token at a time, which no context can split. {fix}")


def eval_command(
    model: RunOrModel,
    data: DataPaths,
    step: Step = None,
    revision: Revision = None,
    mesh: MeshSizes = None,
    cpu_devices: CpuDevices = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's cross-entropy on text or conversations, for each --data and overall.

    Conversations are scored whole, and text in sequences of up to 1,024 tokens.
    """
    from jaxmoe.experiments.config import parse_override
    from jaxmoe.experiments.trained.evaluation import combine, evaluate_sources
    from jaxmoe.experiments.trained.sources import read_sources

    overrides = dict(map(parse_override, settings or ()))
    devices, commit = start(model, step, revision, mesh, cpu_devices, splits_rows=True)
    sources = read_sources(
        model, data, mesh=devices, step=step, revision=commit, overrides=overrides, say=say
    )
    results = evaluate_sources(sources, say)
    overall, several = combine(results.values()), len(results) > 1
    if as_json:
        each = {"sources": {name: result._asdict() for name, result in results.items()}}
        print(json.dumps(overall._asdict() | (each if several else {})))
        return
    for name, result in results.items() if several else ():
        _print_evaluation(result, f"{name}: loss")
    _print_evaluation(overall, "Loss")


def _print_evaluation(result: "Evaluation | PairEvaluation", label: str) -> None:
    from jaxmoe.experiments.trained.preferences import PairEvaluation

    print(
        f"{printable(label)} {result.loss:.4f}, perplexity {result.perplexity:,.2f}, "
        f"over {result.tokens:,} tokens."
    )
    if isinstance(result, PairEvaluation):
        print(
            f"The chosen answer, which that scores, is the likelier in {result.accuracy:.1%} "
            f"of {result.pairs:,} pairs."
        )


def generate_command(
    model: RunOrModel,
    text: Annotated[
        str | None, Argument(help="The text to continue, or with --chat a user's message.")
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Answer each line or record, as JSON lines.")
    ] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="A system message. It implies --chat.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Answer through the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(metavar="N", help="The most tokens to write.")] = 128,
    temperature: Annotated[float, Option(metavar="T", help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample from the K likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the likeliest that sum to P.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The random seed.")] = 0,
    precision: Annotated[
        str | None,
        Option(metavar="P", help="fp32, bf16 or fp16. On a GPU, a run's own."),
    ] = None,
    quantize: Annotated[
        str | None, Option(metavar="nf4", help="Hold the experts in 4 bits.")
    ] = None,
    offload: Annotated[
        bool | None, Option(help="Keep the layers in host memory. By default as the run did.")
    ] = None,
    step: Step = None,
    revision: Revision = None,
    mesh: MeshSizes = None,
    cpu_devices: CpuDevices = None,
) -> None:
    """Generate text from a prompt and print it as it comes, or answer a file of prompts."""
    from jaxmoe.experiments.trained.completion import PromptReader, completions, warn_past_limit
    from jaxmoe.experiments.trained.loading import default_precision, load, load_source
    from jaxmoe.models.generation.api import check_limits, stream
    from jaxmoe.models.generation.sampling import Sampling
    from jaxmoe.utils.dtypes import DTYPES
    from jaxmoe.utils.progress import heartbeat

    # Check every argument before reading the weights.
    if (text is None) == (prompts is None):
        raise UsageError("Give either a text to continue, or a file of them with --prompts.")
    sampling: dict[str, Any] = vars(Sampling(temperature, top_k, top_p))
    check_limits(max_new_tokens, seed)
    check_choice("--precision", precision, (None, *DTYPES))
    check_choice("--quantize", quantize, (None, "nf4"))
    devices, commit = start(model, step, revision, mesh, cpu_devices)
    source = load_source(model, step, commit)
    reader = PromptReader(source, chat, system)
    read = reader.file(prompts) if prompts else [(text, reader.text(text or ""))]
    values, encoded = zip(*read, strict=True)
    warn_past_limit(source, max(encoded, key=lambda prompt: len(prompt.tokens)), max_new_tokens)

    storage: dict[str, Any] = {"packed": True, "quantize": quantize, "offload": offload}
    precision = precision or default_precision(model, step, devices)
    loaded = load(model, devices, step=step, revision=commit, dtype=precision, **storage)
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "seed": seed, "mesh": devices}
    options |= sampling
    limit = f"Stopped at --max-new-tokens {max_new_tokens}, before an end token"
    if prompts is None:
        (prompt,) = encoded
        columns = stream(loaded, [prompt.tokens], eos_id=prompt.end_ids, **options)  # type: ignore[arg-type]
        if not _print_stream(reader.tokenizer, prompt, columns):
            say(f"{limit}.")
        return
    with heartbeat("generating"):
        cut = _print_answers(values, completions(loaded, reader.tokenizer, encoded, **options))
    if cut:
        say(f"{limit}, in {cut:,} of {len(values):,} answers.")


def _print_stream(tokenizer: Any, prompt: "Prompt", columns: Iterable[Any]) -> bool:
    """Print one row's text as it comes, and tell whether it reached an end token."""
    from jaxmoe.experiments.trained.completion import text_pieces

    written: list[int] = []

    def tokens() -> Iterator[int]:
        for column in columns:
            written.append(int(column[0]))
            yield written[-1]

    for piece in text_pieces(tokenizer, prompt, tokens()):
        print(printable(piece), end="", flush=True)
    print(flush=True)
    return written[-1] in prompt.end_ids


def _print_answers(prompts: Iterable[Any], answers: Iterable[tuple[str, bool]]) -> int:
    """Print a line of JSON for each prompt, and count the answers that were cut short."""
    cut = 0
    for prompt, (completion, finished) in zip(prompts, answers, strict=True):
        record = {"prompt": prompt, "completion": completion, "finished": finished}
        line = json.dumps(record, ensure_ascii=False, default=str)
        print(line if printable(line) == line else json.dumps(record, default=str), flush=True)
        cut += not finished
    return cut


def export_command(
    run: Annotated[Path, Argument(help="A run's folder.")],
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    step: Step = None,
    dtype: Annotated[
        str | None, Option(help="fp32, bf16 or fp16. By default the base model's.")
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write LoRA's adapters alone, and do not merge.")
    ] = False,
    base: Annotated[
        bool, Option("--base", help="Write LoRA's base alone, with its values in training.")
    ] = False,
    layout: Annotated[
        str | None,
        Option(help="The adapter's layout: peft (default), or servers for vLLM and SGLang."),
    ] = None,
) -> None:
    """Write a run's weights, config and tokenizer as a Hugging Face model."""
    from jaxmoe.experiments.trained.export import export_run

    def show(line: str) -> None:
        print(printable(line))

    dtype = dtype and dtype.lower()
    step, family = export_run(
        run, out, step=step, dtype=dtype, adapter=adapter, base=base, layout=layout, say=show
    )
    family = family.removesuffix("_text")
    kind = f"a LoRA adapter for a {family} model" if adapter else f"a {family} model"
    what = "the base" if base else f"step {step}"
    show(f"Wrote {out}: {what} of {run}, as {kind}.")
