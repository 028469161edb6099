"""Client stubs for jetstream.proto: `from jetstream_pt.serving.proto import jetstream_pb2, jetstream_pb2_grpc`."""
