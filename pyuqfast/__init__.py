"""How far to trust a language model's answer."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyuqfast import ops, reference
    from pyuqfast._build_info import build_info
    from pyuqfast.answers.extract import extract_answer
    from pyuqfast.answers.voting import Vote, vote
    from pyuqfast.engine import Engine
    from pyuqfast.ensemble import Ensemble
    from pyuqfast.estimate import Estimate, Path
    from pyuqfast.executors.server.sampler import OpenAISampler
    from pyuqfast.logs import score_completion
    from pyuqfast.measures.catalog import MEASURES
    from pyuqfast.measures.statistics import Summary, summarize
    from pyuqfast.measures.texts import text_measures
    from pyuqfast.policy import Policy
    from pyuqfast.probing.probe import Probe
    from pyuqfast.scorer import Scorer

# Run from a checkout, this folder hides the installed package, which holds the native module.
__path__ = extend_path(__path__, __name__)
__version__ = "0.1.0"
__all__ = [
    "MEASURES",
    "Engine",
    "Ensemble",
    "Estimate",
    "OpenAISampler",
    "Path",
    "Policy",
    "Probe",
    "Scorer",
    "Summary",
    "Vote",
    "build_info",
    "extract_answer",
    "ops",
    "reference",
    "score_completion",
    "summarize",
    "text_measures",
    "vote",
]

# Names load on first use: torch and transformers take seconds to import.
_HOMES = {
    "MEASURES": "measures.catalog",
    "Engine": "engine",
    "Ensemble": "ensemble",
    "Estimate": "estimate",
    "OpenAISampler": "executors.server.sampler",
    "Path": "estimate",
    "Policy": "policy",
    "Probe": "probing.probe",
    "Scorer": "scorer",
    "Summary": "measures.statistics",
    "Vote": "answers.voting",
    "build_info": "_build_info",
    "extract_answer": "answers.extract",
    "score_completion": "logs",
    "summarize": "measures.statistics",
    "text_measures": "measures.texts",
    "vote": "answers.voting",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"pyuqfast.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"pyuqfast.{name}")
    raise AttributeError(f"module 'pyuqfast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
