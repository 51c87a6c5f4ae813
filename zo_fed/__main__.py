from zo_fed.cli import main

main()
