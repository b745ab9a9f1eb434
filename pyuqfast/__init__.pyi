from . import ops as ops
from . import reference as reference
from .calibration.policy import Policy as Policy
from .engine.kernels.build import build_info as build_info
from .engine.remote.sampler import OpenAISampler as OpenAISampler
from .engine.token_engine import Engine as Engine
from .ensemble import Ensemble as Ensemble
from .estimate import Decision as Decision
from .estimate import Estimate as Estimate
from .estimate import Evidence as Evidence
from .estimate import Field as Field
from .estimate import Path as Path
from .estimate import Sentence as Sentence
from .estimate import Usage as Usage
from .kinds.answer import extract_answer as extract_answer
from .kinds.answer import text_measures as text_measures
from .kinds.answer import vote as vote
from .logs import score_completion as score_completion
from .measures.catalog import MEASURES as MEASURES
from .measures.statistics import Summary as Summary
from .measures.statistics import summarize as summarize
from .method.vote import Vote as Vote
from .probe import Probe as Probe
from .results import read_results as read_results
from .results import to_frame as to_frame
from .scorer import Scorer as Scorer

__version__: str
