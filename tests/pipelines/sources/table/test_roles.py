"""Roles as people type them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipelines.sources.table.speakers import Roles


@pytest.mark.parametrize("role", ["customer", " Customer ", "CUSTOMER:", "customer.", "ｃｕｓｔｏｍｅｒ", "End User"])
def test_any_spelling_of_the_customers_role_is_known(role):
    assert (Roles().stored_name(role), Roles().is_customer(role)) == ("user", True)


def test_a_named_role_matches_in_any_unicode_form():
    roles = Roles(["Abonné"])
    assert [roles.is_customer(role) for role in ("abonne\u0301 :", "Conseiller")] == [True, False]


@pytest.mark.parametrize(("customer", "agent"), [(True, False), (False, True), (0, 1), (1, 0)])
def test_a_role_may_be_false_or_zero_in_any_layout(joined, tmp_path, customer, agent):
    turns = [{"role": customer, "text": "a"}, {"role": agent, "text": "b"}]
    rows = [{"user": 7, "chat": 1, "order": order, **turn} for order, turn in enumerate(turns)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    pq.write_table(pa.table({"user": [7], "messages": [turns]}), tmp_path / "lists.parquet")
    (from_rows,) = joined(
        tmp_path / "rows.parquet", conversation_field="chat", customer_role=customer, agent_role=agent
    )
    (from_list,) = joined(tmp_path / "lists.parquet", customer_role=customer, agent_role=agent)
    assert from_rows.messages == from_list.messages == (("user", "a"), ("assistant", "b"))


def test_any_other_option_that_is_false_is_not_set(joined, save):
    assert joined(save("a.csv", "user,text\n1,a\n"), date_field=False, sentences=False)[0].text == "a"


def test_an_answer_of_zero_is_a_turn(joined, save):
    turns = [{"role": "user", "content": "1 - 1?"}, {"role": "assistant", "content": 0}]
    (chat,) = joined(save("a.csv", f'user,messages\n1,"{turns!r}"\n'))
    assert chat.messages[1] == ("assistant", "0")
