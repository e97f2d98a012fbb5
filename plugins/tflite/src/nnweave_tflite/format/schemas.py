"""The parts of the TFLite, Circle and model-metadata schemas that nnweave reads or writes."""

from nnweave_tflite.format.flat import Schema
from nnweave_tflite.format.options import CIRCLE_ONLY, FIRST_UNION, SECOND_UNION

_ALL_OPTIONS = (*FIRST_UNION, *SECOND_UNION, *CIRCLE_ONLY)
OPTIONS_OF = {name: options for options in _ALL_OPTIONS for name in options.operators.split()}


def _enum(names: str, first: int = 0) -> dict[int, str]:
    return dict(enumerate(names.split(), first))


_TENSOR = (
    "shape:[i32] type:TensorType buffer:u32 name:str quantization:QuantizationParameters "
    "is_variable:bool sparsity:SparsityParameters shape_signature:[i32] has_rank:bool _ "
)
_SUBGRAPH = "tensors:[Tensor] inputs:[i32] outputs:[i32] operators:[Operator] name:str "
_SHARED_TYPES = (
    "FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64 "
    "RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16 "
)

TFLITE = Schema(
    b"TFL3",
    "Model",
    tables={
        "Model": "version:u32 operator_codes:[OperatorCode] subgraphs:[SubGraph] description:str "
        "buffers:[Buffer] _ metadata:[Metadata] signature_defs:[SignatureDef]",
        "OperatorCode": "deprecated_builtin_code:i8 custom_code:str version:i32=1 builtin_code:i32",
        "SubGraph": _SUBGRAPH,
        "Tensor": _TENSOR + "external_buffer:u32",
        "Operator": "opcode_index:u32 inputs:[i32] outputs:[i32] builtin_options:BuiltinOptions "
        "custom_options:{u8} _ _ intermediates:[i32] large_custom_options_offset:u64 "
        "large_custom_options_size:u64 builtin_options2:BuiltinOptions2",
        "Buffer": "data:{u8} offset:u64 size:u64",
        "Metadata": "name:str buffer:u32",
        "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:str _ "
        "subgraph_index:u32",
        "TensorMap": "name:str tensor_index:u32",
        "QuantizationParameters": "_ _ scale:{f32} zero_point:{i64} details:QuantizationDetails "
        "quantized_dimension:i32",
        "BlockwiseQuantization": "scales:i32 zero_points:i32 block_size:i32 block_shape:[i32]",
        "SparsityParameters": "traversal_order:[i32] block_map:[i32] "
        "dim_metadata:[DimensionMetadata]",
        "DimensionMetadata": "format:DimensionType dense_size:i32 "
        "array_segments:SparseIndexVector array_indices:SparseIndexVector",
        "Int32Vector": "values:{i32}",
        "Uint16Vector": "values:{u16}",
        "Uint8Vector": "values:{u8}",
        **{options.table: options.fields for options in _ALL_OPTIONS},
    },
    enums={
        "TensorType": _enum(_SHARED_TYPES + "INT2 UINT4 FLOAT8_E4M3FN FLOAT8_E5M2"),
        "Activation": _enum("NONE RELU RELU_N1_TO_1 RELU6 TANH SIGN_BIT"),
        "Padding": _enum("SAME VALID"),
        "MirrorMode": _enum("REFLECT SYMMETRIC"),
        "Combiner": _enum("SUM MEAN SQRTN"),
        "LstmKernel": _enum("FULL BASIC"),
        "WeightsFormat": _enum("DEFAULT SHUFFLED4x16INT8") | {127: "SHUFFLED16x1FLOAT32"},
        "DimensionType": _enum("DENSE SPARSE_CSR"),
    },
    unions={
        "BuiltinOptions": {options.tag: options.table for options in (*FIRST_UNION, *CIRCLE_ONLY)},
        "BuiltinOptions2": {options.tag: options.table for options in SECOND_UNION},
        "QuantizationDetails": {2: "BlockwiseQuantization"},
        "SparseIndexVector": _enum("Int32Vector Uint16Vector Uint8Vector", 1),
    },
)

CIRCLE = Schema(
    b"CIR0",
    "Model",
    tables={
        **TFLITE.tables,
        "SubGraph": _SUBGRAPH + "data_format:i8",
        "Tensor": _TENSOR + "compression_type:i8",
    },
    enums={
        **TFLITE.enums,
        "TensorType": _enum(
            "MXINT8 MXFP4 GGML_Q8_1 GGML_Q8_0 GGML_Q4_1 GGML_Q4_0 UINT4 " + _SHARED_TYPES, -7
        ),
    },
    unions={**TFLITE.unions, "QuantizationDetails": {3: "BlockwiseQuantization"}},
)

METADATA_ENTRY = "TFLITE_METADATA"
METADATA_VERSION = 1, 5
"""Of the schema below, which is whole, so that metadata can be changed and written again."""
AXIS_LABELS, VALUE_LABELS = 2, 3
"""The types of the files that name the places along an axis, and a tensor's values."""

METADATA = Schema(
    b"M001",
    "ModelMetadata",
    tables={
        "ModelMetadata": "name:str description:str version:str subgraphs:[SubGraphMetadata] "
        "author:str license:str files:[AssociatedFile] min_parser_version:str",
        "SubGraphMetadata": "name:str description:str inputs:[TensorMetadata] "
        "outputs:[TensorMetadata] files:[AssociatedFile] inputs_process_units:[ProcessUnit] "
        "outputs_process_units:[ProcessUnit] inputs_groups:[TensorGroup] "
        "outputs_groups:[TensorGroup] custom:[CustomMetadata]",
        "TensorMetadata": "name:str description:str dimension_names:[str] content:Content "
        "process_units:[ProcessUnit] stats:Stats files:[AssociatedFile]",
        "TensorGroup": "name:str tensor_names:[str]",
        "CustomMetadata": "name:str data:{u8}",
        "AssociatedFile": "name:str description:str type:i8 locale:str version:str",
        "Stats": "max:[f32] min:[f32]",
        "Content": "properties:ContentProperties range:ValueRange",
        "ValueRange": "min:i32 max:i32",
        "ImageProperties": "color_space:i8 default_size:ImageSize",
        "ImageSize": "width:u32 height:u32",
        "BoundingBoxProperties": "index:[u32] type:i8 coordinate_type:i8",
        "AudioProperties": "sample_rate:u32 channels:u32",
        "ProcessUnit": "options:ProcessUnitOptions",
        "NormalizationOptions": "mean:[f32] std:[f32]",
        "ScoreCalibrationOptions": "score_transformation:i8 default_score:f32",
        "ScoreThresholdingOptions": "global_score_threshold:f32",
        "BertTokenizerOptions": "vocab_file:[AssociatedFile]",
        "SentencePieceTokenizerOptions": "model:[AssociatedFile] vocab_file:[AssociatedFile]",
        "RegexTokenizerOptions": "delim_regex_pattern:str vocab_file:[AssociatedFile]",
    },
    enums={},
    unions={
        "ContentProperties": _enum(
            "FeatureProperties ImageProperties BoundingBoxProperties AudioProperties", 1
        ),
        "ProcessUnitOptions": _enum(
            "NormalizationOptions ScoreCalibrationOptions ScoreThresholdingOptions "
            "BertTokenizerOptions SentencePieceTokenizerOptions RegexTokenizerOptions",
            1,
        ),
    },
)
