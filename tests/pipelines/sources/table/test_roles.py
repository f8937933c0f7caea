"""Roles as people type them."""

import pytest

from pipelines.sources.table.speakers import Roles


@pytest.mark.parametrize("role", ["customer", " Customer ", "CUSTOMER:", "customer.", "ｃｕｓｔｏｍｅｒ", "End User"])
def test_any_spelling_of_the_customers_role_is_known(role):
    assert (Roles().stored_name(role), Roles().is_customer(role)) == ("user", True)


def test_a_named_role_matches_in_any_unicode_form():
    roles = Roles(["Abonné"])
    assert [roles.is_customer(role) for role in ("abonne\u0301 :", "Conseiller")] == [True, False]
