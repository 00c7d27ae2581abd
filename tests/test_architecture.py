import re

from conftest import ROOT

ORDER = ["errors", "startup", "runtime", "data", "compiled", "files", "capture", "marks", "problem"]
ORDER += [
    "simulate",
    "networks",
    "estimate",
    "formulation",
    "serving",
    "train",
    "solver",
    "storage",
]
ORDER += ["results", "api"]
SOURCES = {path: path.read_text("utf-8") for path in (ROOT / "fbsde_keras").rglob("*.py")}


def test_imports_run_one_way_and_the_solver_knows_no_problem():
    for rank, layer in enumerate(ORDER):
        package = ROOT / "fbsde_keras"
        paths = [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/*.py")]
        assert paths
        for path in paths:
            text = path.read_text("utf-8")
            imported = re.findall(r"from fbsde_keras\.(\w+)", text)
            for names in re.findall(r"from fbsde_keras import (.+)", text):
                imported += names.split(", ")
            assert set(imported) <= set(ORDER[: rank + 1]), path
            assert "problem.reference" not in text, path


def test_only_public_names_of_tensorflow_and_keras_are_used():
    private = r"tensorflow\.python|keras\.src|__internal__|(?<!self)(?<!super\(\))\._[a-z]\w*"
    for path, text in SOURCES.items():
        found = set(re.findall(private, text)) - {"._replace", "._asdict", "._fields", "._key"}
        assert not found, path
