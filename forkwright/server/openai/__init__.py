"""OpenAI's API with vLLM's extensions. Requests are translated into the operations that programs send."""

from starlette.routing import Route

from forkwright.server.openai.chat import chat_completions
from forkwright.server.openai.completions import completions
from forkwright.server.openai.decisions import decisions
from forkwright.server.openai.embeddings import embeddings
from forkwright.server.openai.models import list_models, show_model
from forkwright.server.openai.responses.routes import create_response, stored_response
from forkwright.server.openai.tokens import detokenize, tokenize

routes = [
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/responses", create_response, methods=["POST"]),
    Route("/v1/responses/resp_{key}", stored_response, methods=["GET", "DELETE"]),
    Route("/v1/decisions", decisions, methods=["POST"]),
    Route("/v1/embeddings", embeddings, methods=["POST"]),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", show_model),
    Route("/tokenize", tokenize, methods=["POST"]),
    Route("/detokenize", detokenize, methods=["POST"]),
]
