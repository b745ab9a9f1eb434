"""``pyuqfast ask``"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pyuqfast.cli import flags
from pyuqfast.cli.shared_options import Shared
from pyuqfast.options import Deciding, Embedding, Sampling


@flags.with_shared
def ask(
    shared: Shared,
    question: Annotated[str, Argument(help="The question, or the input for --questions.")],
    as_json: flags.Json = False,
    passages: Annotated[
        list[str] | None, Option("--context", help="A passage that it is about. Repeatable.")
    ] = None,
    images: Annotated[
        list[Path] | None, Option("--image", help="An image that it is about. Repeatable.")
    ] = None,
    reply: Annotated[str | None, Option(help="Check this reply, in place of answering.")] = None,
    sentences: flags.Sentences = False,
    schema: flags.SchemaFile = None,
    questions: flags.QuestionsFile = None,
) -> None:
    """Answer one question, and say how far to trust the answer."""
    if not (question.strip() or (questions and images)):
        raise ValueError("The question is empty: give one, in quotes.")
    if sentences and not (reply and passages):
        raise ValueError("--sentences needs a --reply and a --context.")
    from rich.console import Console

    from pyuqfast.cli.display import show
    from pyuqfast.kinds.fields import Schema
    from pyuqfast.records.images import FILES, Image
    from pyuqfast.records.inputs import Inputs

    values: dict[str, Any] = {
        "prompt": question,
        "context": passages,
        "reply": reply,
        "images": images,
    }
    values["questions"] = shared.questions_in(
        questions, reply=reply, schema=schema, sentences=sentences
    )
    if not questions:
        shared.refuse([*Deciding.names(), *Embedding.names()], "without --questions")
    values["schema"] = shared.schema_in(schema, sentences=sentences)
    if schema:
        Schema.of(values["schema"]).grammar()  # which refuses a bad one before the slow load
    inputs = Inputs(values, flags.kind_asked_for(sentences, questions), FILES)
    for image in images or ():
        _ = Image(image, FILES).pages  # which refuses a bad one before the slow load

    shared = shared.with_fitted_settings()
    pipeline = shared.pipeline()
    status = "Scoring" if inputs.kind else f"Sampling {shared.of(Sampling).n_paths} paths"
    with Console(stderr=True).status(status):
        estimate = pipeline.one(inputs, shared.keywords(Sampling, Deciding))
    if as_json:
        print(json.dumps(estimate.to_dict(), allow_nan=False))
    else:
        show(estimate, Console())
