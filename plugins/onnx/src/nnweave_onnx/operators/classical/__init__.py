"""The operators of `ai.onnx.ml`, to which scikit-learn, XGBoost and LightGBM export.

Where the standard is silent they follow ONNX Runtime, for which the exporters write.
"""

from nnweave_onnx.operators.classical import encoders, features, linear, trees

OPERATORS = {
    f"ai.onnx.ml.{name}": converter
    for module in (encoders, features, linear, trees)
    for name, converter in module.OPERATORS.items()
}
