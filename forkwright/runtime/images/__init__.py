"""Images: transformers' processors and vision encoders make the embeddings that the decoder reads."""
