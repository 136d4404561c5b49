"""Fine-tunes released GPT-2 on instructions, serves the result, and asks it questions with OpenAI's client.

pip install '.[serve]' openai
python examples/assistant.py instruction-data.json --out runs/assistant [other options of hotloop train]
"""

import argparse
import os
import re
import subprocess
import sys

from openai import OpenAI

HOTLOOP = [sys.executable, "-m", "hotloop"]
QUESTIONS = ["What is the capital of France?", "What is an antonym of 'cold'?"]

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("data", help="rows of instructions and answers")
parser.add_argument("--out", default="runs/assistant")
arguments, others = parser.parse_known_args()

if status := subprocess.call([*HOTLOOP, "train", arguments.data, "--from", "gpt2", "--out", arguments.out, *others]):
    sys.exit(status)

with subprocess.Popen([*HOTLOOP, "serve", arguments.out, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:  # it names its address when it is ready
            print(line, end="", file=sys.stderr)
            if address := re.search(r"http://\S+/v1", line):
                break
        else:
            sys.exit(server.wait())

        client = OpenAI(base_url=address[0], api_key=os.environ.get("HOTLOOP_API_KEY", "unused"))
        for question in QUESTIONS:
            messages = [{"role": "user", "content": question}]
            reply = client.chat.completions.create(model=arguments.out, messages=messages, temperature=0, max_tokens=40)
            print(f"\n> {question}\n{reply.choices[0].message.content}")
    finally:
        server.terminate()
