"""The parameters that neither completions nor chat supports."""

from forkwright.server.core.parameters import NoOpValues

# These are rejected, since ignoring one would silently change the output. Unknown names are ignored,
# since clients send many that only label a request.
UNSUPPORTED: NoOpValues = {
    # OpenAI
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"], []),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "chat_template": ("",),
    "documents": ([],),
    "guided_whitespace_pattern": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # SGLang and llama.cpp
    "json_schema": (),
    "lora_path": ("",),
    "mirostat": (0,),
    "regex": (),
    "repeat_penalty": (1,),
    "stop_regex": ([], ""),
    "typical_p": (1,),
}
