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
    "Det": "a determinant needs pivoting, which no other operator offers",
    "Unique": "its four outputs would take several sorts of the whole input",
    "NonMaxSuppression NonZero": "the size of its result depends on the data, and no other operator's can stand in",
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


@rewrites(*_REASONS)
def no_sensible_rewrite(op: Builder, node: ir.Node) -> Outputs:
    """Leave the node as it is, and say why no other operators can replace it.

    It fires on operators that have no equivalent, such as those for text, so that the finding says what to do instead.
    """
    raise Unsupported(_REASONS[op_name(node)])
