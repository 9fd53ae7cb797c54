import pytest

import envyard as ey


def said(*texts, **fields):
    return [{"role": "assistant", "content": text, **fields} for text in texts]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<answer> 1 < 2 </answer>", "1 < 2"),
        ("<answer>1</answer> no: <answer>2</answer>", "2"),
        ("use <answer> tags: <answer>2</answer>", "2"),
        ("<result>3</result>", "3"),
        ("<think><answer>1</answer></think>", None),
        ("<think>so <answer>1</answer> or", None),
        ("so <answer>1</answer></think>", None),
        ("<answer>1", None),
    ],
)
def test_xml_parser_takes_the_last_answer_outside_the_reasoning(text, answer):
    assert ey.XMLParser(["think", ("answer", "result")]).parse_answer(said(text)) == answer


def test_xml_parser_reads_every_field():
    parsed = ey.XMLParser(["think", "move"]).parse("<think>why</think><move>e4</move>")
    assert (parsed.think, parsed.move) == ("why", "e4")


def test_format_reward_is_the_share_of_well_formed_turns():
    reward = ey.XMLParser(["think", "answer"]).get_format_reward_func()
    good = "<think>a</think><answer>b</answer>"
    assert reward(said(good, "<answer>b</answer>", good + "<answer>c</answer>", "")) == 0.25
    assert reward(said("<answer>b</answer>", reasoning_content="a")) == 1


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        ("<think>a</think> b", "B", 1),
        ("a</think> b", "B", 1),
        ("b", "B", 0),
        ("<think>a", "", 0),
        ("<think>a</think>", "", 0),
        ("<think>a</think><think>c</think>b", "B", 0),
    ],
)
def test_think_parser(text, answer, reward):
    parser = ey.ThinkParser(extract_fn=str.upper)
    assert (parser.parse_answer(said(text)), parser.get_format_reward_func()(said(text))) == (answer, reward)


@pytest.mark.parametrize("parser", [ey.Parser(), ey.ThinkParser(), ey.XMLParser(["think", "plan", "answer"])])
def test_a_parser_reads_and_rewards_its_own_format(parser):
    completion = said(parser.format_answer("42"))
    assert (parser.parse_answer(completion), parser.get_format_reward_func()(completion)) == ("42", 1)
