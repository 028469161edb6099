from jetstream_pt.service import Job as Job
