from sheepgroup.cli.main import main

main()
