"""Twelve everyday requests, half of them chat and half code. None asks for its own text to be repeated."""

from transformers import AutoTokenizer

CHAT = (
    "Explain why the sky is blue, and why sunsets are red.",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "I have three days in Rome. Plan them for me.",
    "Write a polite email that asks my landlord to repair the heating.",
    "What are the pros and cons of renting a home compared with buying one?",
    "A train leaves at 9:15 and covers 210 km at 84 km/h. When does it arrive? Show your steps.",
)
CODE = (
    "Write a Python function that merges two sorted lists, with a docstring.",
    "Write a JavaScript function that debounces another, and explain how it works.",
    "Write a SQL query for the five customers who spent most last year, and the tables that it needs.",
    "Implement a stack of integers in C, with push and pop.",
    "Write a bash script that backs up a folder and deletes backups older than a week.",
    "Write a Python class for a bank account, and unit tests for it.",
)
REPLY_TOKENS = 128


def tokenized(model: str) -> list[list[int]]:
    """Return the token ids of each request in the model's chat template, the chat ones first."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    conversations = [[{"role": "user", "content": text}] for text in CHAT + CODE]
    return tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
