"""A GPU feature that does not build, or gives wrong results, is left out."""

import logging
from collections.abc import Callable

from bentobelt.errors import brief

logger = logging.getLogger(__name__)


def passes(feature: str, check: Callable[[], object]) -> bool:
    """`check` raises if the feature will not do."""
    try:
        check()
    except Exception as failure:
        logger.warning("Going on without %s, which will be slower: %s", feature, brief(failure))
        return False
    return True
