from serve_app.cli import main

main(prog_name="tagserve")
