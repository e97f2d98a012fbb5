"""Files as people save them give the clean file's array, or a message that names the cause."""

import io
import os
import struct
import warnings
import zipfile
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms

from nnweave.errors import InputError, LimitError
from nnweave.ir import Quantization
from nnweave.model import TensorSpec
from nnweave_cli.files import (
    ImageOptions,
    UnknownFileError,
    check_target,
    read_input,
    read_inputs,
)
from nnweave_cli.files.outputs import OutputFile

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]
WAVE = np.random.default_rng(0).integers(-30000, 30000, 400).astype(np.int16)


def spec(shape, dtype=np.uint8, name="x", **more):
    return TensorSpec(name, np.dtype(dtype), shape, **more)


def read(path, spec, **options):
    return read_input(path, spec, ImageOptions(**options))


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "photo.png")
    return path


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 6, 8, 3), PIXELS[None]),
        (("n", 3, "h", "w"), PIXELS.transpose(2, 0, 1)[None]),
        (("n", "h", "w", 3), PIXELS[None]),
        ((6, 8, 3), PIXELS),
        ((3, 6, 8), PIXELS.transpose(2, 0, 1)),
    ],
)
def test_an_image_takes_the_inputs_layout(photo, shape, expected):
    np.testing.assert_array_equal(read(photo, spec(shape)), expected, strict=True)


@pytest.mark.parametrize("shape", [(1, 6, 8, 1), (1, 1, 6, 8), (1, 6, 8), ("n", 6, 8), (6, 8)])
def test_a_grey_input_may_leave_out_axes(tmp_path, shape):
    Image.fromarray(GREY).convert("RGB").save(tmp_path / "grey.png")
    expected = GREY.reshape([1 if size == "n" else size for size in shape])
    np.testing.assert_array_equal(read(tmp_path / "grey.png", spec(shape)), expected, strict=True)


def test_an_image_is_resized(tmp_path):
    Image.fromarray(np.kron([[0, 200]], np.ones((40, 40))).astype(np.uint8)).save(
        tmp_path / "a.png"
    )
    got = read(tmp_path / "a.png", spec((1, 5, 10, 1)))
    assert got.shape == (1, 5, 10, 1)
    assert (got[0, :, :4] == 0).all()
    assert (got[0, :, 6:] == 200).all()


@pytest.mark.parametrize("shape", [(1, 640), (1, 1, 257), ("n", "c", "h", "w"), (4, 6, 8, 3), ()])
def test_an_input_that_is_no_image_says_so(photo, shape):
    with pytest.raises(InputError, match=r"photo.png: it is an image, but \"x\""):
        read(photo, spec(shape))


@pytest.mark.parametrize("pixels", [GREY, GREY * np.uint16(257)], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("name", ["phone.png", "scan.tiff"])
def test_exif_rotation_is_honoured(tmp_path, name, pixels):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    Image.fromarray(np.rot90(pixels)).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read(tmp_path / name, spec((6, 8))), GREY)


SAVED_AS = {
    "palette.png": lambda: Image.fromarray(GREY).convert("P"),
    "palette.gif": lambda: Image.fromarray(GREY).convert("P"),
    "alpha.png": lambda: Image.fromarray(GREY).convert("RGBA"),
    "grey alpha.png": lambda: Image.fromarray(GREY).convert("LA"),
    "cmyk.tiff": lambda: Image.fromarray(GREY).convert("CMYK"),
    "deep.png": lambda: Image.fromarray(GREY * np.uint16(257)),
    "deep.pgm": lambda: Image.fromarray(GREY * np.uint16(257)),
    "deep big-endian.tiff": lambda: Image.fromarray((GREY * np.uint16(257)).astype(">u2")),
    "café photo.BMP": lambda: Image.fromarray(GREY),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_form_of_an_image_gives_the_same_pixels(tmp_path, name):
    SAVED_AS[name]().save(tmp_path / name)
    expected = np.stack([GREY] * 3, axis=-1)
    np.testing.assert_array_equal(read(tmp_path / name, spec((6, 8, 3))), expected)
    bare = (tmp_path / name).rename(tmp_path / "no extension")
    np.testing.assert_array_equal(read(bare, spec((6, 8, 3))), expected)


def test_a_cmyk_image_may_carry_the_profile_of_its_rgb_original(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(PIXELS).convert("CMYK").save(tmp_path / "print.tiff", icc_profile=profile)
    np.testing.assert_array_equal(read(tmp_path / "print.tiff", spec((6, 8, 3))), PIXELS)


def test_transparency_needs_a_background(tmp_path):
    Image.new("RGBA", (8, 6), (10, 20, 30, 0)).save(path := tmp_path / "clear.png")
    with pytest.raises(InputError, match="--background"):
        read(path, spec((6, 8, 3)))
    assert (read(path, spec((6, 8, 3)), background="white") == 255).all()
    assert (read(path, spec((6, 8, 4)))[..., 3] == 0).all()


@pytest.mark.parametrize(
    ("options", "normalization", "expected"),
    [
        ({"range": (-1, 1)}, None, PIXELS / 127.5 - 1),
        ({"mean": (1, 2, 3), "std": (50,)}, None, (PIXELS - [1, 2, 3]) / 50),
        ({"range": (0, 1), "mean": (0.5,), "std": (0.25,)}, None, (PIXELS / 255 - 0.5) / 0.25),
        ({}, ((127.5,), (127.5,)), PIXELS / 127.5 - 1),
        ({"range": (0, 1)}, ((127.5,), (127.5,)), PIXELS / 255),
    ],
)
def test_float_pixels_are_scaled_as_told(photo, options, normalization, expected):
    got = read(photo, spec((6, 8, 3), np.float32, normalization=normalization), **options)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, atol=1e-6)  # float32 rounding


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--range LOW,HIGH"),
        ({"mean": (0.5,), "std": (0.25,)}, "add --range 0,1"),
        ({"mean": (1, 2)}, "2 numbers for 3 channel"),
        ({"std": (0,)}, "must be positive"),
        ({"range": (1,)}, "two different numbers"),
    ],
)
def test_scaling_is_never_guessed(photo, options, message):
    with pytest.raises(InputError, match=message):
        read(photo, spec((6, 8, 3), np.float32), **options)


def test_quantized_inputs_span_their_type_or_follow_the_range(photo):
    signed = spec((6, 8, 3), np.int8, quantization=Quantization.of(4, -100))
    np.testing.assert_array_equal(read(photo, signed), PIXELS.astype(int) - 128)
    np.testing.assert_array_equal(read(photo, signed, range=(0, 255)), np.rint(PIXELS / 4) - 100)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_form_of_a_wav_gives_the_same_samples(tmp_path, subtype, container, channels):
    samples = WAVE / np.float32(32768)
    path = tmp_path / "sound"
    soundfile.write(path, np.stack([samples] * channels, 1), 16000, subtype, format=container)
    np.testing.assert_array_equal(read(path, spec(("n", "t"), np.float32)), samples[None])
    np.testing.assert_array_equal(read(path, spec((400,), np.int16)), WAVE, strict=True)


def test_a_wav_may_leave_its_length_open_but_not_fall_short_of_it(tmp_path):
    soundfile.write(path := tmp_path / "yes.wav", WAVE, 16000)
    whole = bytearray(path.read_bytes())
    path.write_bytes(whole[:-100])
    with pytest.raises(InputError, match="cut short"):
        read(path, spec(("n",), np.int16))
    # As ffmpeg and sox write to a pipe, and as a file is after the tags at its end were stripped.
    for file_size, data_size in (2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000), (2000, 800):
        whole[4:8], whole[40:44] = struct.pack("<I", file_size), struct.pack("<I", data_size)
        path.write_bytes(whole)
        np.testing.assert_array_equal(read(path, spec(("n",), np.int16)), WAVE)


def test_a_stereo_input_gets_both_channels(tmp_path):
    frames = np.stack([WAVE, WAVE[::-1]], 1)
    soundfile.write(path := tmp_path / "song.wav", frames, 16000)
    np.testing.assert_array_equal(read(path, spec(("n", 2, "t"), np.int16)), frames.T[None])
    np.testing.assert_array_equal(read(path, spec(("t", 2), np.int16)), frames)
    with pytest.raises(InputError, match="400 samples"):
        read(path, spec((2, 200), np.int16))


def test_a_mono_wav_is_not_cut_in_two_for_a_stereo_input(tmp_path):
    soundfile.write(tmp_path / "yes.wav", WAVE, 16000)
    with pytest.raises(InputError, match="give a stereo WAV"):
        read(tmp_path / "yes.wav", spec((1, 2, "n"), np.float32))


def test_a_wav_is_not_taken_for_features(tmp_path):
    soundfile.write(tmp_path / "yes.wav", WAVE, 16000)
    with pytest.raises(InputError, match=r"400 samples at 16,000 Hz .*\[1, 49, 10, 1\]"):
        read(tmp_path / "yes.wav", spec((1, 49, 10, 1), np.float32))


@pytest.mark.parametrize("stored", [lambda x: x.astype(">f4"), np.asfortranarray])
def test_an_npy_may_have_any_byte_and_axis_order(tmp_path, stored):
    np.save(tmp_path / "x.npy", stored(PIXELS.astype(np.float32)))
    got = read(tmp_path / "x.npy", spec((6, 8, 3), np.float32))
    np.testing.assert_array_equal(got, PIXELS.astype(np.float32), strict=True)


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_pickles_are_refused(tmp_path, name, save):
    save(tmp_path / name, np.array([{}], object))
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / name, spec((1,)))


def npy_header(*shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def test_an_array_that_declares_a_huge_size_is_refused_unread(tmp_path):
    (path := tmp_path / "x").write_bytes(npy_header(10**12))
    with pytest.raises(InputError, match=r"declares uint8\[1000000000000\], but holds 0 bytes"):
        read(path, spec(("n",)))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header(10**12) + bytes(10**5))
        archive.filelist[0].file_size = 2 * 10**12
    with pytest.raises(LimitError, match="tensor_bytes"):
        read(path, spec(("n",)))
    with pytest.raises(InputError, match=r"x.npy: its shape is \[1000000000000\]"):
        read(path, spec(("n", 3)))


def test_a_photo_of_108_megapixels_is_read(tmp_path):
    Image.new("L", (12_000, 9_000), 70).save(path := tmp_path / "phone.jpg")
    with warnings.catch_warnings(action="error"):
        assert (read(path, spec((6, 8))) == 70).all()


def test_an_image_that_declares_a_huge_size_is_refused_unread(photo):
    contents = bytearray(photo.read_bytes())
    contents[16:24] = struct.pack(">II", 14_000, 14_000)
    contents[29:33] = struct.pack(">I", zlib.crc32(contents[12:29]))
    photo.write_bytes(contents)
    with pytest.raises(InputError, match=r"photo.png: .* limit of 178956970 pixels"):
        read(photo, spec((6, 8, 3)))


def test_an_archive_may_hold_other_files_but_no_password(tmp_path):
    np.savez(path := tmp_path / "x.npz", anything=PIXELS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._anything.npy", b"\0\5\26\7")
    np.testing.assert_array_equal(read(path, spec((6, 8, 3))), PIXELS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.filelist[0].flag_bits |= 1
        archive.writestr("README", "")
    with pytest.raises(InputError, match="encrypted"):
        read(path, spec((6, 8, 3)))


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UnknownFileError, match="pipe: it is a pipe"):
        read(tmp_path / "pipe", spec((1,)))


def test_raw_bytes_fill_the_input_or_say_how_far_off_they_are(tmp_path):
    WAVE.astype("<i2").tofile(path := tmp_path / "X.BIN")
    np.testing.assert_array_equal(read(path, spec(("n", 8), np.int16)), WAVE.reshape(-1, 8))
    with pytest.raises(InputError, match=r"800 bytes do not fill \"x\" int16\[1, 8\]"):
        read(path, spec((1, 8), np.int16))


@pytest.mark.parametrize(
    ("name", "contents", "error", "message"),
    [
        ("README", b"# Samples", UnknownFileError, "starts with b'# Samples'"),
        ("more.h5", b"\x89HDF\r\n\x1a\n", UnknownFileError, "starts with"),
        ("empty.npy", b"", InputError, "it is empty"),
        ("lfs.png", b"version https://git-lfs.github.com/spec/v1\n", InputError, "git lfs pull"),
        ("missing.png", None, InputError, "No such file"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, name, contents, error, message):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=f"{name}: .*{message}") as raised:
        read(tmp_path / name, spec((6, 8, 3)))
    assert raised.type is error


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["npy", "npz", "png", "jpg", "bmp", "gif", "tiff", "wav"])
def test_a_damaged_file_is_read_or_refused(tmp_path, suffix):
    path, rng = tmp_path / f"x.{suffix}", np.random.default_rng(0)
    writers = {
        "npy": lambda: np.save(path, PIXELS),
        "npz": lambda: np.savez_compressed(path, x=PIXELS),
        "wav": lambda: soundfile.write(path, WAVE, 16000),
    }
    writers.get(suffix, lambda: Image.fromarray(PIXELS).save(path))()
    whole, refused = path.read_bytes(), 0
    for case in range(60):
        damaged = bytearray(whole[: rng.integers(1, len(whole))] if case % 3 == 0 else whole)
        damaged[rng.integers(len(damaged))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            read(path, spec((400,), np.int16) if suffix == "wav" else spec((6, 8, 3)))
        except InputError as error:
            refused += str(error).startswith(str(path))
    assert refused >= 10


class TestMatchingFilesWithInputs:
    SPECS = (spec((1,), name="a=b"), spec((1,), name="c:0"))

    @pytest.fixture(autouse=True)
    def files(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        np.save("1.npy", [1])
        np.save("k=2.npy", [2])
        np.savez("named.npz", **{"c:0": [2], "a=b": [1], "label": [9]})
        np.savez("ordered.npz", [1], [2])
        np.savez("other.npz", p=[1], q=[2])

    @pytest.mark.parametrize(
        "arguments", ["1.npy k=2.npy", "c:0=k=2.npy 1.npy", "named.npz", "ordered.npz"]
    )
    def test_by_order_or_name(self, arguments):
        got = read_inputs(arguments.split(), self.SPECS, ImageOptions())
        assert [(name, array.item()) for name, array in got.items()] == [("a=b", 1), ("c:0", 2)]

    def test_one_input_takes_the_array_that_is_no_label(self):
        np.savez("set.npz", y=[9], x=[1], scale=0.5)
        assert read_inputs(["set.npz"], self.SPECS[:1], ImageOptions()) == {"a=b": 1}

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ("1.npy", r"takes 2 input\(s\) but got 1"),
            ("named.npz 1.npy", r"takes 2 input\(s\) but got 3"),
            ("d=1.npy", r'no input "d"; it takes "a=b" uint8\[1\], "c:0"'),
            ("c:0=1.npy named.npz", '"c:0" is given twice'),
            ("other.npz", r"holds \['p', 'q'\]"),
        ],
    )
    def test_a_mismatch_lists_the_inputs(self, arguments, message):
        with pytest.raises(InputError, match=message):
            read_inputs(arguments.split(), self.SPECS, ImageOptions())


def test_outputs_of_any_name_are_saved(tmp_path):
    arrays = {"file": PIXELS, "model/dense:0": WAVE, "words": np.array(["é", "b"], object)}
    OutputFile(tmp_path / "out.npz", ()).save(arrays)
    with np.load(tmp_path / "out.npz") as saved:
        assert {k: v.tolist() for k, v in saved.items()} == {
            k: v.tolist() for k, v in arrays.items()
        }


def test_only_inputs_and_their_contents_are_protected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (member := tmp_path / "package/model.tflite").parent.mkdir()
    member.touch()
    check_target(member, [None, "", "absent"])
    with pytest.raises(InputError, match="also an input"):
        check_target(member, ["package"])
