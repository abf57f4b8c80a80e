"""Writes small GGUF files with the `gguf` package."""

import gguf


def write_gguf(path, metadata, tensors=()):
    """A key whose value is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_keys(original, path, keys):
    """A copy of a file and of its recorded answers, with some of its architecture's keys changed."""
    reader = gguf.GGUFReader(original)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    changes = {f"{metadata['general.architecture']}.{key}": value for key, value in keys.items()}
    path.with_suffix(".gguf.json").write_bytes(original.with_suffix(".gguf.json").read_bytes())
    return write_gguf(path, metadata | changes, reader.tensors)
