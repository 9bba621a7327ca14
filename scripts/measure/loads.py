from tests.support.loads import *  # noqa: F403  # TEMPORARY
