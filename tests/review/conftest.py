import pytest

import dkt
from tests.review.piles import Tab, pile


@pytest.fixture
def serve(tmp_path):
    """Starts a review, by default of a pile into labels.csv, and returns a tab of its page."""
    pages = []

    def serve(pool=None, out="labels.csv", **options):
        review = dkt.review_boxes if "classes" in options else dkt.review_labels
        pages.append(page := review(pool or pile(tmp_path), tmp_path / out, **options))
        tab = Tab(page.url)
        tab.page = page
        return tab

    yield serve
    for page in pages:
        page.close()
