"""Operators that have no sensible rewrite, each with the reason."""

import onnx_ir as ir

from onnxfix.graph import Builder, Outputs, op_name
from onnxfix.rewrite import Unsupported, rewrites

_TREES = "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor"
_CLASSIC_MODELS = (
    "ArrayFeatureExtractor Binarizer Imputer LinearClassifier LinearRegressor Normalizer Scaler "
    "SVMClassifier SVMRegressor"
)
_LOOKUPS = "CastMap CategoryMapper DictVectorizer FeatureVectorizer LabelEncoder OneHotEncoder ZipMap"


def _ml(ops: str) -> str:
    return " ".join(f"ai.onnx.ml::{name}" for name in ops.split())


_GROUPS = {
    "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer": (
        "text is processed only on the CPU; do this step before the model"
    ),
    "ImageDecoder": "no other operator can decode an image; decode it before the model",
    "Det": "a determinant needs pivoting, which takes about twenty other nodes for each row",
    "Unique": "its four outputs would take several sorts of the whole input",
    "NonMaxSuppression NonZero": (
        "the size of its result depends on the data, and onnxfix can fix that only where the rows are scattered back, "
        "or padded and cut to a constant count"
    ),
    "Multinomial": "no other operator draws the same random numbers",
    "MaxRoiPool": "its windows differ from region to region; RoiAlign, which succeeded it, runs on CUDA",
    "MelWeightMatrix": "its sizes are only known at run time; with constant inputs, it is computed once at load",
    "Optional OptionalGetElement OptionalHasElement": "no other operator handles optional values",
    "SplitToSequence": "onnxfix cannot build the sequence from other operators",
    _ml(_TREES): "walking trees with tensor operators would visit every leaf for every row",
    _ml(_CLASSIC_MODELS): "ONNX Runtime keeps ai.onnx.ml on the CPU, and onnxfix does not translate it",
    _ml(_LOOKUPS): "maps and lookups by key exist only on the CPU",
}
_REASONS = {name: reason for names, reason in _GROUPS.items() for name in names.split()}

_SEQUENCES = """ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength SequenceMap SplitToSequence"""
_RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"

# The standard operators that cannot be written in the core (see `core`), with the reasons that the manual gives.
OUTSIDE_THE_CORE = {
    "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer": "The core has no operator for text.",
    "ImageDecoder": "No other operator can decode an image.",
    _RANDOM: "No other operator draws the same random numbers. Dropout in training mode stays for this reason too.",
    _SEQUENCES: "The core has only tensors. A sequence that is read only at constant positions is removed beforehand.",
    "Optional OptionalGetElement OptionalHasElement": "The core has no optional values.",
    "NonMaxSuppression": "It is rewritten only if its result is padded and cut to a constant count.",
    "MaxRoiPool": "Its windows differ in size from region to region, by the data.",
    "MelWeightMatrix": "onnxfix has no decomposition. In practice, its inputs and so its result are constants.",
    _ml(_TREES): "Walking trees with tensor operators would visit every leaf for every row.",
    _ml("SVMClassifier SVMRegressor"): "onnxfix has no decomposition of their kernels and votes.",
    _ml(_LOOKUPS): "They work on maps, text or lookups by key, which onnxfix does not translate.",
}


@rewrites(*_REASONS)
def no_sensible_rewrite(op: Builder, node: ir.Node) -> Outputs:
    """Leave the node as it is, and say why no other operators can replace it.

    It fires on operators that have no equivalent, such as those for text, so that the finding says what to do instead.
    """
    raise Unsupported(_REASONS[op_name(node)])
