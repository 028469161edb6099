from jetstream_pt.service import Service as Service
