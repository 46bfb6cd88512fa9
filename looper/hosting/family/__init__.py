"""`--processes`: a supervisor, and the whole workers that it starts. POSIX only."""
