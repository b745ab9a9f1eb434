from . import ops as ops
from . import reference as reference
from .api.engine import Engine as Engine
from .api.ensemble import Ensemble as Ensemble
from .api.logs import score_completion as score_completion
from .api.probe import Probe as Probe
from .api.scorer import Scorer as Scorer
from .calibration.policy import Policy as Policy
from .estimate import Decision as Decision
from .estimate import Estimate as Estimate
from .estimate import Evidence as Evidence
from .estimate import Field as Field
from .estimate import Path as Path
from .estimate import Sentence as Sentence
from .estimate import Usage as Usage
from .kernels.build import build_info as build_info
from .measures.catalog import MEASURES as MEASURES
from .measures.statistics import Summary as Summary
from .measures.statistics import summarize as summarize
from .measures.texts import text_measures as text_measures
from .parsing.extract import extract_answer as extract_answer
from .parsing.voting import Vote as Vote
from .parsing.voting import vote as vote
from .runtime.server.sampler import OpenAISampler as OpenAISampler

__version__: str
