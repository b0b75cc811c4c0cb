"""Getting bentobelt into a Bento. It is on no index, so it goes in as source."""

import re
import shutil
from importlib.metadata import requires
from pathlib import Path
from typing import Any

import attrs
import yaml
from bentoml.exceptions import BentoMLException
from bentoml.images import Image

import adaptive_batching

PACKAGES = (Path(__file__).parents[2], Path(adaptive_batching.__file__).parent)
LEFT_OUT = shutil.ignore_patterns("__pycache__", "template", ".*")
# Beyond BentoML's own, for serving and for `accelerate`. torch is for the user to choose, or to do without.
REQUIRED = ("greenlet", "httptools", "numba", "pydantic-settings", "uvicorn", "uvloop")
# Options of a bentofile that BentoML ignores for a service with an image.
IGNORED = (("docker", "cuda_version"), ("docker", "dockerfile_template"), ("python", "wheels"))
PRECOMPILE = (  # as root, in the Bento's folder
    "cd src && python -m compileall -q --invalidation-mode checked-hash ."
    ' && XDG_CACHE_HOME="$BENTOML_HOME/.cache" python -m bentobelt.kernels.cpu.precompile'
    ' && chown -R "$BENTO_USER:$BENTO_USER" "$BENTOML_HOME/.cache" .'
)


def copy_source(folder: Path) -> None:
    """Unless the folder has its own copy."""
    for package in PACKAGES:
        if not (folder / package.name).exists():
            shutil.copytree(package, folder / package.name, ignore=LEFT_OUT)


class BentobeltImage(Image):  # type: ignore[misc]
    def freeze(self, bento_fs: Path, *args: Any, **kwargs: Any) -> Any:
        """BentoML calls it once the project's files are in the Bento."""
        source = bento_fs / "src"
        if source.is_dir():
            copy_source(source)
        for requirement in requires("bentobelt") or ():
            if re.split(r"[^\w-]", requirement)[0] in REQUIRED:
                self.python_requirements += f"{requirement}\n"
        return super().freeze(bento_fs, *args, **kwargs)


class ImpliedImage(BentobeltImage):
    """For a service that names none, and whose bentofile says it all."""

    def freeze(self, bento_fs: Path, *args: Any, **kwargs: Any) -> Any:
        _refuse_ignored_options(
            bento_fs, "give @bentobelt.service image=None, and install bentobelt in the image yourself"
        )
        return super().freeze(bento_fs, *args, **kwargs)


class ProjectImage(Image):  # type: ignore[misc]
    def freeze(self, bento_fs: Path, *args: Any, **kwargs: Any) -> Any:
        _refuse_ignored_options(bento_fs, "take image= out of service.py, and each container will compile its kernels")
        self.build_include(*(package.name for package in PACKAGES))
        self.post_commands.append(PRECOMPILE)
        return super().freeze(bento_fs, *args, **kwargs)


def project_image() -> Image:
    """The image that a project's bentofile describes, with the CPU kernels compiled at its build."""
    return _from_bentofile(ProjectImage)


def with_bentobelt(image: Image | None) -> Image:
    if image is None:
        return _from_bentofile(ImpliedImage)
    copied = BentobeltImage()
    for field in attrs.fields(Image):
        setattr(copied, field.name, getattr(image, field.name))
    return copied


def _from_bentofile(kind: type[Image]) -> Image:
    image = kind()
    image.base_image = ""  # BentoML derives these anew, from the bentofile's distro and Python
    image.commands = []
    return image


def _refuse_ignored_options(bento_fs: Path, advice: str) -> None:
    bentofile = bento_fs / "src" / "bentofile.yaml"
    options = yaml.safe_load(bentofile.read_bytes()) if bentofile.exists() else {}
    ignored = [f"{section}.{key}" for section, key in IGNORED if (options.get(section) or {}).get(key)]
    if any((options.get("conda") or {}).values()):
        ignored.append("conda")
    if ignored:
        raise BentoMLException(f"the bentofile's {ignored[0]} cannot go with a Bento that includes bentobelt: {advice}")
