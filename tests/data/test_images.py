import io
import struct
import zipfile
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from est_cert.data import open_images, read_some_labels


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def test_a_folder_as_people_have_it(tmp_path):
    grey = Image.new("L", (9, 20), 100)
    save(grey, tmp_path / "Zebra" / "grey.PNG")
    save(grey.convert("RGBA"), tmp_path / "Zebra" / "deeper" / "clear.png")
    save(grey.convert("P"), tmp_path / "ant" / "palette.gif")
    save(Image.fromarray(np.full((5, 5), 25700, np.uint16)), tmp_path / "ant" / "deep.png")
    save(grey.convert("CMYK"), tmp_path / "e\u0301lan" / "写真.JPG", quality=100)
    for stray in (".DS_Store", "ant/._deep.png", "ant/notes.txt"):
        (tmp_path / stray).write_text("x")

    images = open_images(tmp_path)
    assert images.class_names == ["Zebra", "ant", "élan"]
    assert images.labels.tolist() == [0, 0, 1, 1, 2]
    assert np.abs(images.read((16, 12, 3)).astype(int) - 100).max() <= 1
    notes = " ".join(images.notes)
    assert all(
        part in notes
        for part in ("5 resized to 16x12", "notes.txt", "1 read as values from 0 to 65535")
    )
    named = open_images(tmp_path, class_names=["élan", "bee", "ant", "Zebra"])
    assert named.labels.tolist() == [3, 3, 2, 2, 0]
    with pytest.raises(ValueError, match="Zebra"):
        open_images(tmp_path, class_names=["élan", "ant"])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_exif_rotation_is_undone(tmp_path, name, orientation):
    stored = Image.fromarray(np.arange(0, 240, 10, np.uint8).reshape(4, 6)).convert("RGB")
    stored.getexif()[0x0112] = orientation
    path = save(stored, tmp_path / name, exif=stored.getexif(), lossless=True)
    upright = np.asarray(ImageOps.exif_transpose(stored))
    assert (open_images(path, labelled=False).read(upright.shape)[0] == upright).all()


def test_broken_and_huge_images_are_named(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    path = save(Image.fromarray(noise), tmp_path / "cut.png")
    whole = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + whole[24:29]
    huge = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    for content, cause in ((whole[:999], "truncated"), (b"text", "not an image"), (huge, "limit")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"cut.png.*{cause}"):
            open_images(tmp_path, labelled=False).read()


def test_arrays_in_their_usual_forms(tmp_path):
    x, y = np.arange(128, dtype=np.uint8).reshape(2, 8, 8), np.array([1, 0])
    path = tmp_path / "data.npz"
    for arrays in (
        {"x": x, "y": y},
        {"images": x[..., None] / 255, "labels": np.eye(2)[y]},
        {"X_test": x.astype(float), "Y_test": ["dog", "cat"], "x_train": 0 * x, "y_train": 1 - y},
    ):
        np.savez(path, **arrays)
        images = open_images(path)
        assert (images.read()[..., 0] == x).all()
        assert (images.labels == y).all()
    assert list(map(type, images.class_names)) == [str, str]
    assert (open_images((x, y)).read()[..., 0] == x).all()


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}], object), "y": [0]}, "pickled"),
        ({"x": np.full((1, 8, 8), -1.5), "y": [0]}, "raw pixels"),
        ({"x": np.zeros((1, 3, 8, 8)), "y": [0]}, "channels last"),
        ({"x": np.zeros((2, 8, 8)), "y": [0]}, "1.*2"),
        ({"a": [0], "b": [0]}, "must hold the arrays"),
    ],
)
def test_bad_arrays_are_explained(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=f"data.npz.*{cause}"):
        open_images(tmp_path / "data.npz")


def test_an_array_that_claims_terabytes_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (2**41,)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match="the limit is 32 GiB"):
        open_images(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("dtype", "white"), [("int32", 255), ("int32", 65535), ("float32", 1), ("uint16", 65535)]
)
def test_a_deep_tiff_keeps_its_brightness(tmp_path, dtype, white):
    ramp = np.arange(256).reshape(16, 16)
    path = save(Image.fromarray((ramp * white / 255).astype(dtype)), tmp_path / "deep.tif")
    assert (open_images(path, labelled=False).read()[0, :, :, 0] == ramp).all()


def test_a_tiff_of_unknown_scale_is_refused(tmp_path):
    path = save(Image.fromarray(np.full((4, 4), 10**6, np.int32)), tmp_path / "deep.tif")
    with pytest.raises(ValueError, match="deep.tif.*scale is unknown"):
        open_images(path, labelled=False).read()


@pytest.mark.parametrize("resize", ["bilinear", "nearest", "antialiased"])
@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "colour.png", "colour.tif", "x.npz"])
def test_sixteen_bits_are_kept(tmp_path, name, resize):
    counts = (40_000 + np.arange(3 if "colour" in name else 1) * np.ones((6, 6, 1))).astype("u2")
    if name == "x.npz":
        np.savez(tmp_path / name, x=counts[None])
    else:
        cv2.imwrite(tmp_path / name, counts[..., ::-1])
    images = open_images(tmp_path / name, labelled=False, resize=resize)
    assert images.is_deep and (images.read() == 156).all()
    found = images.read((4, 4, 3), rounded=False)[0] * 257
    np.testing.assert_allclose(found, np.broadcast_to(counts[:4, :4], found.shape), atol=0.05)


@pytest.mark.parametrize(("ink", "mode"), [(0, "RGBA"), (255, "RGBA"), (0, "LA")])
def test_a_drawing_in_the_alpha_channel_shows(tmp_path, ink, mode):
    alpha = np.diag([255, 255, 102, 255]).astype(np.uint8)
    rgba = np.dstack([np.full((4, 4, 3), ink, np.uint8), alpha])
    path = save(Image.fromarray(rgba).convert(mode), tmp_path / "a.png")
    for images in (open_images(path, labelled=False), open_images((rgba[None], [0]))):
        assert (images.read((4, 4, 1))[0, ..., 0] == (alpha if ink else 255 - alpha)).all()


def test_a_photo_that_was_cut_out_keeps_the_pixels_of_kerass_loader(tmp_path):
    rgba = np.zeros((6, 6, 4), np.uint8)
    rgba[1:3, 1:3] = (200, 90, 30, 255)
    path = save(Image.fromarray(rgba), tmp_path / "a.png")
    assert (open_images(path, labelled=False).read()[0] == rgba[..., :3]).all()


def test_thumbnails_are_no_images_and_an_empty_class_is_named(tmp_path):
    for name in ("ant/1.png", "ant/@eaDir/1.png/THUMB.jpg", "#recycle/2.png", "$RECYCLE.BIN/3.png"):
        save(Image.new("L", (4, 4)), tmp_path / name)
    (tmp_path / "bee").mkdir()
    images = open_images(tmp_path)
    assert (images.names, images.class_names) == (["ant/1.png"], ["ant", "bee"])
    assert "'bee'" in images.notes[0]


@pytest.fixture
def flat(tmp_path):
    for name in ("01.png", "02.png", "sub/03.png"):
        save(Image.new("L", (4, 4)), tmp_path / "flat" / name)

    def opened(table, **options):
        (tmp_path / "labels.csv").write_text(table)
        return open_images(tmp_path / "flat", labels=tmp_path / "labels.csv", **options)

    return opened


@pytest.mark.parametrize(
    "table",
    [
        "file,class\nsub/03.png,dog\n01.png,dog\n02.png,cat\n",
        "01.png,dog\n02.png,cat\n03.png,dog\n",
        "01.png,1\n02.png,0\n03.png,1.0\n",
        "file,cat,dog,remark\n01.png,0,1,x\n02.png,1.0,0,\n03.png,0,TRUE,y\n",
        "file,label,is_valid\n01.png,Dog,1\n02.png,cat,0\n03.png,dog,0\n",
        "Details,Values,\nfile,cat,dog\n01.png,0,1\n02.png,1,0\n03.png,0,1\n",
        "file,label\n01.png,dog.\n02.png,cat\n03.png,dog\n",
        "id,breed\n01,dog\n02,cat\n03,dog\n",
        "Labels\n\n;Label;Path;Site\n0;dog;flat\\01.png;a\n1;cat;flat\\02.png;b\n2;dog;sub\\03.png;a",
    ],
)
def test_labels_from_a_table(flat, table):
    assert flat(table).labels.tolist() == [1, 0, 1]


def test_a_table_of_labels_that_does_not_fit(flat):
    images = flat("file,label\n02.png,cat\n09.png,dog\n", class_names=["dog", "cat"])
    assert (images.names, images.labels.tolist()) == (["02.png"], [1])
    assert all(name in " ".join(images.notes) for name in ("09.png", "01.png"))
    for rows, cause in (("01.png,a\n01.png,b", "line 3.*before"), ("x.png,a", "but not 01.png")):
        with pytest.raises(ValueError, match=f"labels.csv.*{cause}"):
            flat(f"file,label\n{rows}")


def test_a_file_with_no_label_is_left_out(flat):
    images = flat("file,label\n01.png,NA\n02.png,none\n03.png,dent\n")
    assert (images.class_names, images.labels.tolist()) == (["dent", "none"], [1, 0])


@pytest.mark.parametrize(
    "text",
    ["dog\ncat", "dog, cat", "1: dog\n2: cat", '{"cat": 1, "dog": 0}', '{"1": "cat", "0": "dog"}'],
)
def test_a_file_of_class_names(flat, tmp_path, text):
    (names := tmp_path / "names.txt").write_text(text)
    images = flat("file,label\n01.png,cat\n02.png,dog\n", class_names=names)
    assert (images.class_names, images.labels.tolist()) == (["dog", "cat"], [1, 0])


@pytest.mark.parametrize(
    ("names", "both", "first"),
    [
        ("a,b", "b a", "a"),
        ("a,b", "1 0", "0"),
        ("a x,b", "['b', 'a x']", "['a x']"),
        ("a x,b", '["a x", "b"]', "a x"),
        ("a|x,b", '"a|x"|b', "a|x"),
    ],
)
def test_tags_in_one_cell(flat, names, both, first):
    table = f"file\ttags\n01.png\t{both}\n02.png\t{first}\n03.png\t\n".replace(
        '\t"a|x"|b', '\t"""a|x""|b"'
    )
    images = flat(table, class_names=names, multi_label=True)
    assert images.labels.tolist() == [[1, 1], [1, 0], [0, 0]]


def test_a_files_rows_add_up_to_its_labels(flat):
    images = flat("file,label\n01.png,a\n02.png,b\n01.png,b\n", multi_label=True)
    assert images.labels.tolist() == [[1, 1], [0, 1]]


def test_some_labels_need_names_that_tell_the_files_apart(tmp_path):
    (path := tmp_path / "some.csv").write_text("file,label\n1.png,DOG\n2.png,\n")
    assert read_some_labels(path, ["0.png", "a/1.png", "2.png"], ["cat", "dog"]).tolist() == [
        -1,
        1,
        -1,
    ]
    with pytest.raises(ValueError, match="more than one file"):
        read_some_labels(path, ["a/1.png", "b/1.png"], ["cat", "dog"])


def test_colours_turn_grey_as_in_pillow():
    x = np.random.default_rng(0).integers(256, size=(1, 5, 5, 3), dtype=np.uint8)
    grey = open_images((x, [0])).read((5, 5, 1))[0, ..., 0]
    np.testing.assert_allclose(grey, np.asarray(Image.fromarray(x[0]).convert("L"), int), atol=1)
