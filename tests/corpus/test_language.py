# ruff: noqa: RUF001

import json

import pytest
from support import REPOSITORY

from statecache.corpus.language import is_foreign, is_foreign_question

FOREIGN = {  # a passage, and a question on it
    "Die Fähre legt um sieben Uhr ab und ist mittags zurück.": "Wann legt die Fähre ab?",
    "El ferri sale a las siete y vuelve por la tarde.": "a que hora sale el ferri",
    "Le ferry part à sept heures et revient dans la soirée.": "À quelle heure part le ferry ?",
    "Il traghetto parte alle sette e torna nel pomeriggio.": "Quando parte il traghetto?",
    "De veerboot vertrekt om zeven uur en is voor het eten terug.": "Wanneer vertrekt de boot?",
    "Prom odpływa o siódmej i wraca po południu.": "Kiedy odpływa prom?",
    "Feribot saat yedide kalkar ve öğleden sonra döner.": "Feribot saat kaçta kalkıyor?",
    "Phà khởi hành lúc bảy giờ.": "Khi nào phà khởi hành?",
    "Паром отходит в семь часов.": "Когда отходит паром?",
    "Το πλοίο φεύγει στις επτά.": "Πότε φεύγει το πλοίο;",
    "नौका सात बजे निकलती है।": "नौका कब निकलती है?",
    "تغادر العبّارة في السابعة.": "متى تغادر العبارة؟",
    "渡轮七点出发。\n```\nif you use the ferry\n```": "如何配置 nginx 的 proxy_pass？",
    "フェリーは七時に出発します。": "フェリーは何時に出ますか",
}


@pytest.mark.parametrize(("passage", "question"), FOREIGN.items())
def test_other_languages_are_known(passage, question):
    assert is_foreign(passage)
    assert is_foreign_question(question, ["The ferry leaves at seven."])


@pytest.mark.parametrize(
    "passage",
    [
        "",
        "| José García | São Paulo |\n| Łukasz Żak | Łódź |\n| Иван Петров | Москва |",
        "| Otto von Stein | 214 |\n| Jan van der Berg | 301 |\n| María del Carmen | 12 |",
        "| α | 0.05 |\n| β | 0.2 |\nlatency: 5 μs\npitch: 10 µm",
        "Conﬁg ﬁle locations",
        "Locales: de, en, el, et, ja, se",
        "crème brûlée 7.50\npâté 6.00\njalapeño purée 3.00",
        "```\nel = der(x); del el  # 删除这个元素\n```",
        "The motto of the club is der Weg ist das Ziel, which you can read by the door.",
    ],
)
def test_names_tables_code_and_quotations_are_english(passage):
    assert not is_foreign(passage)


@pytest.mark.parametrize(
    "question",
    [
        "crème brûlée price",
        "los angeles las vegas distance",
        "ps aux su dos",
        "du die",
        "mit des north",
        "wo wrote teh manual",
        "what does der Weg ist das Ziel mean",
        '"Datei nicht gefunden und nicht lesbar" error',
        "北京大学 address",
        "μs timeout",
        "α β values",
    ],
)
def test_keywords_typos_and_quoted_words_are_english(question):
    passages = ["Los Angeles is far from Las Vegas.", "北京大学 is in Haidian, to the north."]
    assert not is_foreign_question(question, passages)


def test_no_question_on_the_manuals_is_foreign():
    files = (REPOSITORY / "configs/reader/questions").glob("*.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    assert len(rows) > 10_000
    assert [row["question"] for row in rows if is_foreign_question(row["question"], [])] == []
