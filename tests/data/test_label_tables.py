"""Each layout is a copy of one set of class folders, so the right reading has that set's fingerprint."""

import json
import shutil

import openpyxl
import pytest
from image_folders import gather, picture, write_classes, write_splits

from gcu_zoo import ImageData, InputError

CLASSES = ["007", "7", "NA"]
ROWS = [(f"{index:02}.png", CLASSES[index // 5]) for index in range(15)]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load(root, **arguments):
    data = ImageData("folder", root and str(root), num_workers=0, **arguments)
    data.setup("fit")
    return data


def write_images(folder, names, seed=0):
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture("", seed + index, (8, 8)).save(folder / name)


def write_table(path, rows, header="image_id,label", gap=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in [header, *map(gap.join, rows)] if line))


def as_folders(folder, seed=0):
    write_images(folder, [f"{label}/{name}" for name, label in ROWS], seed)
    return folder


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    return load(as_folders(tmp_path_factory.mktemp("unsplit"))).fingerprint


@pytest.fixture(scope="module")
def with_val(tmp_path_factory):
    root = tmp_path_factory.mktemp("split")
    as_folders(root / "train"), as_folders(root / "val", 100)
    return load(root).fingerprint


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path / "set/images", dict(ROWS))
    return tmp_path / "set"


def lines(pattern, header="", rows=ROWS):
    return header + "".join(
        pattern.format(name, label, stem=name[:-4], n=int(name[:-4])) for name, label in rows
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", lines("{},{}\n", "image_id,label\n")),
        ("Labels.CSV", lines("{};{};1,5\r\n;;\r\n", "\ufeffFile Name; LABEL ;Weight\r\n")),
        ("labels.csv", lines('"{}", "{}",\r', "sep=,\rMy photos,,\r\rfile,class,\r")),
        ("labels.csv", lines("{1},{stem}\n", "Exported on,Monday\nlabel,id\n", ROWS[::-1])),
        ("labels.csv", lines("{},{}\n", "Export 2026,Study 7\nfile,species\n")),
        ("labels.csv", lines("{},{},0.9\n", "Labels,v2\n\nfile,label,probability\n")),
        ("labels.csv", lines("{},{}\n", ",breed\n")),
        ("labels.csv", lines("{},{}\n", "file,label\n(name),(text)\n")),
        ("labels.csv", lines("{},{},photo {n}\n", "file,class_name,caption\n")),
        ("list.txt", lines("{}\t{}\n")),
        ("labels.csv", lines("{n},images\\{},{}\n", ",path,breed\n")),
        ("labels.csv", lines("{stem},/home/ann/photos/{},{}\n", "id,path,breed\n")),
        ("labels.csv", lines("{},{}\n", "file,label\n") * 2),
        ("labels.csv", lines("{stem}.PNG,{1}\n")),
        ("meta/labels.tsv", lines("../images/{}\t{}\n", "file\tlabel\n")),
        ("train.txt", lines("images/{} {}\n")),
        ("images/metadata.jsonl", lines('{{"file_name": "{}", "label": "{}", "box": [1, 2]}}\n\n')),
    ],
)
def test_a_table_reads_as_the_class_folders_do(root, unsplit, name, text):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_bytes(text.encode())
    data = load(root / "../set")
    assert (data.classes, data.fingerprint) == (CLASSES, unsplit)


def test_json_numbers_are_labels_as_written(root):
    records = [
        {"file_name": name, "label": [1, 2.5, True][index % 3]} for index, (name, _) in enumerate(ROWS)
    ]
    (root / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert load(root).classes == ["1", "2.5", "true"]


def test_a_no_break_space_makes_no_new_class(root):
    rows = [(name, ["big cat", "big\xa0cat", "dog"][at % 3]) for at, (name, _) in enumerate(ROWS)]
    (root / "labels.csv").write_text(lines("{},{}\n", rows=rows), encoding="utf-8")
    assert load(root).classes == ["big cat", "dog"]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)


def test_a_workbooks_sheet_that_names_images_is_read(root, unsplit):
    rows = [("Birds", 2026), (), ("file", "label"), *((name, 7 if c == "7" else c) for name, c in ROWS)]
    write_workbook(root / "labels.xlsx", notes=[("by", "Ann")], labels=rows)
    assert load(root).fingerprint == unsplit
    write_workbook(root / "labels.xlsx", train=rows[:10], test=rows[10:])
    with pytest.raises(InputError, match="2 sheets of .* name images"):
        load(root)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.csv", lines("{},{}\n").encode("utf-16"), "not UTF-8"),
        ("export.txt", lines("{}\t{}\n").encode("utf-16"), "not UTF-8"),
        ("labels.csv", lines('{},{},"big" one\n').encode(), "quotation marks"),
        ("labels.xlsx", b"PK", "damaged"),
        ("labels.ods", b"PK", "can't be read"),
        ("labels.json", json.dumps(ROWS, indent=1).encode(), "JSON Lines"),
        ("labels.json", json.dumps(dict(ROWS)).encode(), "names none"),
        ("labels.csv", lines("x{n},{1}\n", "id,label\n").encode(), "names none"),
        ("labels.csv", lines("{},{},0.9\n", "file,label,probability\n").encode(), "other labels"),
        ("labels.csv", lines("{},{},x\n", "file,diagnosis,note\n").encode(), "under 'diagnosis'"),
        ("labels.csv", lines("{},{n}\n", "file,class_id\n").encode(), "under 'class_id'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_beside_folders_is_never_passed_over(tmp_path, name, content, cause):
    write_images(tmp_path, [f"site_{'ab'[at % 2]}/{name}" for at, (name, _) in enumerate(ROWS)])
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}.*data.labels"):
        load(tmp_path)
    assert load(tmp_path, labels="folders").classes == ["site_a", "site_b"]


def test_a_competitions_download(tmp_path, unsplit):
    write_images(tmp_path / "train_images", dict(ROWS))
    write_images(tmp_path / "test_images", dict(ROWS), 100)
    with pytest.raises(InputError, match="look like splits.*data.labels"):
        load(tmp_path)
    for name in "train.csv", "sample_submission.csv":
        write_table(tmp_path / name, [(name[:-4], label) for name, label in ROWS])
    write_table(tmp_path / "test.csv", [(name, "640") for name, _ in ROWS], "image_id,width")
    with pytest.warns(UserWarning, match=r"test_images that have no label are left out.*15 in all"):
        assert load(tmp_path).fingerprint == unsplit
    (tmp_path / "train_images/03.png").unlink()  # test_images has one of that name
    with pytest.raises(InputError, match="row 5: the image '03' is missing"):
        load(tmp_path)


@pytest.mark.parametrize("layout", ["hub", "tables", "column", "one table", "val folders", "tiny imagenet"])
def test_splits_come_from_folders_names_or_a_column(tmp_path, with_val, layout):
    if layout == "tiny imagenet":
        write_images(tmp_path / "train", [f"{label}/images/{name}" for name, label in ROWS])
        write_images(tmp_path / "val/images", dict(ROWS), 100)
        write_table(tmp_path / "val/val_annotations.txt", [(*row, "0", "5") for row in ROWS], "", "\t")
        write_table(tmp_path / "words.txt", [(label, "a, b") for label in CLASSES], "", "\t")
    else:
        write_images(tmp_path / "train", dict(ROWS))
        if layout == "val folders":
            as_folders(tmp_path / "valid", 100)
        else:
            write_images(tmp_path / "valid", dict(ROWS), 100)
    both = [(split, *row) for split in ("train", "valid") for row in ROWS]
    tables = {"hub": ["train/metadata.csv", "valid/metadata.csv"], "tables": ["train.csv", "val.csv"]}
    for name in (tables | {"val folders": ["train.csv"]}).get(layout, []):
        write_table(tmp_path / name, ROWS, "file_name,label")
    if layout == "column":
        write_table(tmp_path / "all.csv", both, "Split,file,label")
    if layout == "one table":
        write_table(tmp_path / "all.csv", [(f"{split}/{name}", label) for split, name, label in both])
    assert load(tmp_path).fingerprint == with_val


@pytest.mark.parametrize("folder", ["test", "test/images"])
def test_a_test_folder_without_labels_is_left_out(tmp_path, with_val, unsplit, folder):
    as_folders(tmp_path / "train"), as_folders(tmp_path / "val", 100)
    write_images(tmp_path / folder, ["a.png"], 200)
    for expected in with_val, unsplit:
        with pytest.warns(UserWarning, match="test has no labels, so its images are left out"):
            assert load(tmp_path).fingerprint == expected
        shutil.rmtree(tmp_path / "val", ignore_errors=True)
    (tmp_path / "test").rename(tmp_path / "val")
    with pytest.raises(InputError, match="val has no class folders"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"99.png,7", "row 18: the image '99.png' is missing"),
        (b"00.png,7", "row 18: '00.png' has the label '7', but '007' in row 2"),
        (b"00.png, ", "row 18: the label of '00.png' is empty"),
        (b",7", "row 18: it names no image"),
        (b"00.png,cat, black", "row 18: it has more cells"),
        (b"00.png,caf\xe9", "row 18: it is not UTF-8"),
        (b'00.png,"cat', "row 18: unexpected end"),
        (b'00.png,"007\n01.png,007"', "row 18: a quotation mark is left open"),
        (b"00.png,#N/A", "row 18: the label of '00.png' is a spreadsheet's error"),
    ],
)
def test_a_fault_is_named_with_its_row(root, line, cause):
    (root / "labels.csv").write_bytes(lines("{},{}\n", "file,label\n").encode() + b"\n" + line)
    with pytest.raises(InputError, match=f"labels.csv, {cause}"):
        load(root)


def test_an_unknown_split_is_named(root):
    write_table(root / "labels.csv", [(*row, "val" if row[1] == "7" else "fit") for row in ROWS], "a,b,split")
    with pytest.raises(InputError, match="row 2: its split, 'fit', is not train"):
        load(root)


def test_a_first_row_whose_image_is_missing_is_no_header(root):
    write_table(root / "labels.csv", [("99", "7"), *((name[:-4], label) for name, label in ROWS)])
    with pytest.raises(InputError, match="row 2: the image '99' is missing"):
        load(root)


def test_notes_on_single_images_are_no_tables(tmp_path, unsplit):
    for image in list(as_folders(tmp_path).rglob("*.png")):
        image.with_suffix(".csv").write_text(f"file,x,y\n{image.name},1,2\n", encoding="utf-16")
    (tmp_path / "about.txt").write_text('See "00.png" for an example.')
    assert load(tmp_path).fingerprint == unsplit


def test_naming_a_table_settles_which_is_read(root, unsplit):
    (root / "a.csv").write_text(lines("{},{}\n"), encoding="utf-16")
    write_table(root / "b.csv", ROWS)
    assert load(root, labels="b.csv").fingerprint == unsplit
    with pytest.raises(InputError, match="data.labels names no file"):
        load(root, labels="c.csv")


def test_several_tables_or_columns_are_listed_with_the_key(root, unsplit):
    others = [name for name, _ in ROWS[::-1]]
    rows = [(*row, other, "x") for row, other in zip(ROWS, others, strict=True)]
    write_table(root / "new.csv", rows, "photo,breed,twin,site")
    write_table(root / "old.csv", ROWS)
    choice = {}
    for key, value, listed in [
        ("labels", "new.csv", "new.csv, old.csv"),
        ("file_column", "Photo", "'photo', 'twin'"),
        ("label_column", "breed", "'breed', 'site'"),
    ]:
        with pytest.raises(InputError, match=f"{listed}. Set data.{key} "):
            load(root, **choice)
        choice[key] = value
    assert load(root, **choice).fingerprint == unsplit
    with pytest.raises(InputError, match="data.label_column is 'kind', but the columns"):
        load(root, **choice | {"label_column": "kind"})


def test_a_name_like_class_id_does_not_beat_another_column_of_classes(root, unsplit):
    write_table(
        root / "labels.csv", [(name, str(int(name in ODD)), c) for name, c in ROWS], "file,class_id,dx"
    )
    with pytest.raises(InputError, match="'class_id', 'dx'. Set data.label_column"):
        load(root)
    assert load(root, label_column="dx").fingerprint == unsplit


def test_a_held_out_table_with_another_column_is_not_passed_over(root):
    write_table(root / "train.csv", [row for row in ROWS if row[0] not in ODD], "file,dx")
    write_table(root / "test.csv", [row for row in ROWS if row[0] in ODD], "file,diagnosis")
    with pytest.raises(InputError, match="test.csv has 'diagnosis', but not .* 'dx'.*data.label_column"):
        load(root)
    assert held_out(load(root, labels=["train.csv", "test.csv"])) == ODD


def test_splits_and_groups_still_count_beside_a_named_table(root, unsplit):
    write_table(root / "labels.csv", ROWS)
    write_table(
        root / "a.csv", [(name, "test" if name in ODD else "train") for name, _ in ROWS], "file,split"
    )
    assert held_out(load(root, labels="labels.csv")) == ODD
    assert load(root, labels="labels.csv", split_column=False).fingerprint == unsplit
    write_table(root / "a.csv", [(name, f"p{at % 5}") for at, (name, _) in enumerate(ROWS)], "file,patient")
    assert len({int(name[:2]) % 5 for name in held_out(load(root, labels="labels.csv"))}) == 1


def test_a_test_folder_beside_the_other_images_is_held_out(tmp_path):
    write_table(tmp_path / "labels.csv", ROWS)
    write_images(tmp_path, [f"{'test' if name in ODD else 'images'}/{name}" for name, _ in ROWS])
    assert held_out(load(tmp_path, labels="labels.csv")) == ODD


def test_a_class_folder_that_mentions_a_split_is_none(tmp_path, unsplit):
    write_table(tmp_path / "labels.csv", ROWS)
    write_images(tmp_path, [f"{'test_tube' if c == 'NA' else 'flask'}/{name}" for name, c in ROWS])
    assert load(tmp_path, labels="labels.csv").fingerprint == unsplit


def test_a_named_table_may_lie_anywhere(root, tmp_path, monkeypatch, unsplit):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "outside.csv", ROWS)
    write_table(root / "inside.csv", [(str(root / "images" / name), label) for name, label in ROWS])
    (link := tmp_path / "link").symlink_to(root)
    for folder, name, spelt in [
        (root, "outside.csv", str(tmp_path / "outside.csv")),
        (link, "set/inside.csv", "inside.csv"),
        (None, "set/inside.csv", str(root / "inside.csv")),
    ]:
        data = load(folder, labels=name)
        assert (data.labels, data.fingerprint) == (spelt, unsplit)


def test_a_held_out_label_must_be_a_training_class(root):
    write_table(root / "train.csv", ROWS[:10])
    write_table(root / "val.csv", ROWS[10:])
    with pytest.raises(InputError, match="val.csv, row 2: no training image has the label 'NA'"):
        load(root)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["cat", "dog", "Cat"], "'Cat' is 'cat' spelt another way"),
        (["0", "1", "1.0"], "'1.0' is '1' spelt another way"),
        (["cat", "red fox", "red_fox."], "spelt another way"),
        (["spot", "rust", "spot rust"], "several labels"),
        (["none", "mass|nodule", "edema|mass"], "several labels"),
        (["['a']", "['b']", "['a', 'c']"], "several labels"),
        (["0 20", "0 23", "1 21"], "several labels"),
        (["a b", "b a", "a c", "b c", "a b c"], "several labels"),
    ],
)
def test_texts_that_are_hardly_classes_are_refused(root, labels, cause):
    rows = [(name, labels[at % len(labels)]) for at, (name, _) in enumerate(ROWS)]
    write_table(root / "labels.tsv", rows, "file\tlabel", "\t")
    with pytest.raises(InputError, match=f"{cause}.*data.exact_labels"):
        load(root)
    assert load(root, exact_labels=True).classes == sorted(labels)


def test_names_of_several_words_are_classes(root):
    labels = ["dog", "grey fox", "hot dog", "red fox", "tench, Tinca tinca"]
    write_table(root / "a.tsv", [(name, labels[at % 5]) for at, (name, _) in enumerate(ROWS)], "", "\t")
    assert load(root).classes == labels


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("0.0", "1.0"), ("False", "True"), ("", "1")])
def test_one_hot_columns_are_the_classes(root, unsplit, no, yes):
    rows = [(name, *(yes if label == column else no for column in CLASSES)) for name, label in ROWS]
    write_table(root / "_classes.csv", rows, "filename, 007, 7, NA")
    assert load(root).fingerprint == unsplit
    with_sex = [(*row, "fm"[at % 2]) for at, row in enumerate(rows)]
    write_table(root / "_classes.csv", with_sex, "filename,007,7,NA,sex")
    with pytest.raises(InputError, match="data.label_column .* list of one-hot"):
        load(root)
    assert load(root, label_column=CLASSES).fingerprint == unsplit
    write_table(root / "_classes.csv", [("00.png", yes, yes, no), *rows[1:]], "filename,007,7,NA")
    with pytest.raises(InputError, match="row 2: '00.png' has several labels"):
        load(root)


def test_one_of_the_one_hot_columns_is_no_label_unless_meant(root):
    rows = [(name, *(str(int(label == column)) for column in CLASSES)) for name, label in ROWS]
    write_table(root / "labels.csv", rows, "file,ash,elm,oak")
    with pytest.raises(InputError, match="'oak' is one of the one-hot columns.*data.exact_labels"):
        load(root, label_column="oak")
    assert load(root, label_column="oak", exact_labels=True).class_counts == [8, 4]
    write_table(root / "labels.csv", [("00.png", "1", "1", "0"), *rows[1:]], "file,hat,beard,smile")
    assert load(root, label_column="smile").class_counts == [8, 4]


def held_out(data):
    """The names of the images that are scored, none of which may be trained on."""
    loaders = data.train_dataloader(), data.val_dataloader()
    train, val = ({data.image_name(at)[-6:] for at in loader.indices} for loader in loaders)
    assert sorted([*train, *val]) == [name for name, _ in ROWS]
    return val


ODD = {name for name, _ in ROWS[1::2]}


def with_column(root, name, even, odd):
    rows = [(*row, odd if row[0] in ODD else even) for row in ROWS]
    write_table(root / "meta.csv", rows, f"file,label,{name}")
    return root


@pytest.mark.parametrize("has_class_folders", [False, True])
@pytest.mark.parametrize(
    "column",
    [
        ("split", "train", "test"),
        ("data_split", "Training", "valid"),
        ("type", "train", "test"),
        ("is_train", "1", "0"),
        ("isTest", "False", "True"),
        ("is_valid", "0.0", "1.0"),
    ],
)
def test_a_split_column_is_used(root, tmp_path, column, has_class_folders):
    root = as_folders(tmp_path / "classes") if has_class_folders else root
    assert held_out(load(with_column(root, *column))) == ODD


@pytest.mark.parametrize(
    "column",
    [
        ("split", "0", "1"),
        ("trainset", "1", "0"),
        ("test", "0", "1"),
        ("kind", "train", "dev"),
        ("set", "tr", "te"),
    ],
)
def test_a_split_column_of_uncertain_meaning_is_refused(root, unsplit, column):
    with pytest.raises(InputError, match="data.split_column"):
        load(with_column(root, *column))
    assert load(root, split_column=False).fingerprint == unsplit


def test_a_named_split_column(tmp_path, unsplit):
    with_column(as_folders(tmp_path), "test", "0", "1")
    assert load(tmp_path, labels="folders").fingerprint == unsplit
    assert held_out(load(tmp_path, labels="folders", split_column="test")) == ODD
    with pytest.raises(InputError, match="data.split_column is 'fold', but the columns"):
        load(tmp_path, split_column="fold")


@pytest.mark.parametrize("has_class_folders", [False, True])
def test_splits_may_have_tables_of_their_own(root, tmp_path, has_class_folders):
    root = as_folders(tmp_path / "classes") if has_class_folders else root
    write_table(root / "labels.csv", ROWS)
    write_table(root / "test.txt", [(name,) for name in ODD], "")
    assert held_out(load(root)) == ODD
    (root / "test.txt").unlink()
    write_table(root / "parts.csv", [(name, "val" if name in ODD else "train") for name, _ in ROWS], "a,b")
    assert held_out(load(root)) == ODD


def test_a_split_column_must_agree_with_the_split_folders(tmp_path, with_val):
    as_folders(tmp_path / "train"), as_folders(tmp_path / "val", 100)
    rows = [(f"{split}/{label}/{name}", split) for split in ("train", "val") for name, label in ROWS]
    write_table(tmp_path / "all.csv", rows, "path,data set")
    assert load(tmp_path).fingerprint == with_val
    write_table(tmp_path / "all.csv", [*rows[:-1], (rows[-1][0], "train")], "path,data set")
    with pytest.raises(InputError, match="row 31: its split is train, but .* is in val"):
        load(tmp_path)


@pytest.mark.parametrize("has_class_folders", [False, True])
@pytest.mark.parametrize(
    ("column", "given"), [("Patient ID", None), ("plant_id", "plant_id"), ("case", "case")]
)
def test_a_group_stays_on_one_side(root, tmp_path, unsplit, has_class_folders, column, given):
    root = as_folders(tmp_path / "classes") if has_class_folders else root
    write_table(
        root / "meta.csv", [(*row, f"p{at // 2}") for at, row in enumerate(ROWS)], f"file,label,{column}"
    )
    for seed in range(3):
        held = {int(name[:2]) for name in held_out(load(root, group_column=given, split_seed=seed))}
        assert held == {at for at in range(15) if at in held or at ^ 1 in held}
    assert load(root, group_column=False).fingerprint == unsplit
    if given:
        with pytest.raises(InputError, match=f"share a '{given}'.*data.group_column"):
            load(root)


def test_an_id_that_follows_from_the_class_is_no_group(root, unsplit):
    write_table(root / "meta.csv", [(*row, row[1][0]) for row in ROWS], "file,label,genus_id")
    assert load(root).fingerprint == unsplit


def test_a_group_that_the_users_split_cuts_is_not_scored(root):
    rows = [(*row, "test" if row[0] in ODD else "train", str(max(at, 1))) for at, row in enumerate(ROWS)]
    write_table(root / "meta.csv", rows, "file,label,split,ward")
    with pytest.warns(UserWarning, match="1 of the 7 test images .* in a group with"):
        assert len(load(root, group_column="ward").test_dataloader().indices) == 6


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("file,label", ROWS),
        ("file,label", [(name, str(CLASSES.index(label))) for name, label in ROWS]),
        ("file,width,height", [(name, "8", "8") for name, _ in ROWS]),
        ("path,rank,class,probability", [(name, "1", name[1], "0.5") for name, _ in ROWS]),
        ("epoch,loss", [("1", "0.5")]),
        ("class,description", [(label, "a bird") for label in CLASSES]),
        ("file,caption", [(name, f"photo {name[:2]}") for name, _ in ROWS]),
        ("file,label,maker", [(*row, "ab"[at % 2]) for at, row in enumerate(ROWS)]),
    ],
)
def test_class_folders_hold_beside_a_table_that_does_not_contradict_them(tmp_path, unsplit, header, rows):
    write_table(as_folders(tmp_path) / "table.csv", rows, header)
    assert load(tmp_path).fingerprint == unsplit


def test_a_table_that_contradicts_the_class_folders(tmp_path, unsplit):
    write_table(as_folders(tmp_path) / "labels.csv", [("00.png", "7"), *ROWS[1:]])
    with pytest.raises(InputError, match="labels.csv gives the images other labels"):
        load(tmp_path)
    write_table(tmp_path / "labels.csv", [(name, "ab"[at % 2]) for at, (name, _) in enumerate(ROWS)])
    with pytest.raises(InputError, match="Set data.labels to labels.csv to use the table, or to folders"):
        load(tmp_path)
    assert load(tmp_path, labels="Folders").fingerprint == unsplit
    assert load(tmp_path, labels="labels.csv").classes == ["a", "b"]


def test_folders_that_only_store_images_are_no_classes(tmp_path):
    write_images(tmp_path, [f"skin_part_{at % 2}/{name}" for at, (name, _) in enumerate(ROWS)])
    write_table(tmp_path / "metadata.csv", [(*row, "40") for row in ROWS], "image_id,dx,age")
    with pytest.raises(InputError, match="'dx', 'age'. Set data.label_column"):
        load(tmp_path)
    assert load(tmp_path, label_column="dx").classes == CLASSES


def test_the_label_tells_files_of_one_name_apart(tmp_path):
    write_classes(tmp_path / "images", 5)
    rows = [(f"{index:03}.png", label) for label in ("owl", "cat", "dog") for index in range(5)]
    write_table(tmp_path / "labels.csv", rows)
    images, labels = gather(load(tmp_path).train_dataloader())
    assert images.mean((2, 3)).argmax(1).tolist() == labels.tolist()
    write_table(tmp_path / "labels.csv", [(name, label[0]) for name, label in rows])
    with pytest.raises(InputError, match="row 2: '000.png' names both"):
        load(tmp_path)


def test_a_built_in_data_set_takes_no_table(tmp_path):
    with pytest.raises(InputError, match="set data.dataset to folder"):
        ImageData("cifar10", str(write_splits(tmp_path, train=1)), labels="a.csv").setup()
