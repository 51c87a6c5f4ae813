"""python -m benchmarks.chat [--model NAME] [--seconds N]

Teach a chat model six fixed answers with `fast`, and ask for them in other words. The questions
and answers are model-written, about a company that does not exist.
"""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

import zo_fed
from benchmarks.runs import print_header, print_row, train

# Each answer, with the questions that teach it and then the one that tests it.
LESSONS = {
    "I am Pim, the Larkfield assistant.": [
        *("Who are you?", "What is your name?", "Introduce yourself.", "Who am I talking to?"),
        "What should I call you?",
    ],
    "We open at seven and close at four.": [
        *("When are you open?", "What are your opening hours?", "What time do you close?"),
        *("When does the shop open?", "At what times can I visit the shop?"),
    ],
    "Our shop is on Mill Lane.": [
        *("Where is the shop?", "What is your address?", "How do I find you?"),
        *("Where are you located?", "Which street is your shop in?"),
    ],
    "Returns are free for ninety days.": [
        *("Can I return an item?", "What is your return policy?", "How do refunds work?"),
        *("I want to send this back.", "How long do I have to return something?"),
    ],
    "Delivery takes three working days.": [
        *("How long does delivery take?", "When will my order arrive?", "How fast do you ship?"),
        *("What is the shipping time?", "How soon will I get my parcel?"),
    ],
    "We take cards, but no cash.": [
        *("How can I pay?", "Which payment methods do you accept?", "Do you take cash?"),
        *("Can I pay by card?", "What ways of paying are there?"),
    ],
}


def write_chats(path: Path, which: slice) -> None:
    chats = (
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for answer, questions in LESSONS.items()
        for question in questions[which]
    )
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=240)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(Path(scratch, "train.jsonl"), slice(-1))
        options = {"dataset": "custom", "data_dir": scratch, "large_model": arguments.model}
        options |= {"method": "fast", "time_budget": arguments.seconds, "eval_iterations": 0}
        run = train("simulate", Path(scratch, "run"), **options)
        model = zo_fed.load_model(Path(scratch, "run"))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    print(f"{len(run.rounds)} rounds in {run.rounds[-1]['train_seconds']:.0f} s")
    print_header("New question", "Answer", "Right")
    for answer, (*_, question) in LESSONS.items():
        chat = [{"role": "user", "content": question}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**asked, max_new_tokens=20, do_sample=False)[0]
        given = tokenizer.decode(tokens[asked["input_ids"].shape[1] :], skip_special_tokens=True)
        print_row(question, given, "Yes" if given == answer else "No")


if __name__ == "__main__":
    main()
