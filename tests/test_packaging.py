"""Chainstay as it is installed, outside the checkout."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_demo_runs_from_a_built_wheel(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")]
    subprocess.run(install, check=True, capture_output=True)
    # The dependencies are borrowed, without the path file that points at the checkout.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    (tmp_path / "empty").mkdir()
    options = {"cwd": tmp_path / "empty", "env": os.environ | {"CHAINSTAY_HOME": str(tmp_path / "home")}, "text": True}

    found = subprocess.check_output([python, "-c", "import chainstay; print(chainstay.__file__)"], **options)
    demo = subprocess.run([tmp_path / "env/bin/chainstay", "demo"], capture_output=True, **options)
    assert found.startswith(str(packages)) and (packages / "chainstay/py.typed").exists()
    assert demo.returncode == 0, demo.stderr
    assert list((tmp_path / "empty").iterdir()) == []
