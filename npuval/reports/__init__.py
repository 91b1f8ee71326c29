"""A run, as people and other tools read it: HTML, Markdown, JUnit and Prometheus."""
