import re

from conftest import ROOT

ORDER = ["errors", "runtime", "compiled", "files"]
ORDER += ["equation", "scheme", "model", "solver", "results", "api"]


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
