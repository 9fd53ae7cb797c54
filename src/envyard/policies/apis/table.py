"""The three APIs, by the names that `--api` takes. The gateway serves each at its path."""

from envyard.policies.apis import anthropic, chat, responses

APIS = {"chat": chat.CHAT, "responses": responses.RESPONSES, "anthropic": anthropic.ANTHROPIC}
