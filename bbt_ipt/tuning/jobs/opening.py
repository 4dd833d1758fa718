"""What a job hands to an optimizer."""

from typing import NamedTuple

from bbt_ipt.tuning.search.loop import Course
from bbt_ipt.tuning.search.state import Search


class Opening(NamedTuple):
    search: Search
    """With its start judged, and whatever the job tried before any optimizer."""
    course: Course
